"""Double DQN under Lightning, scored by RLEvalCallback. Training is one endless epoch, which `max_steps` ends.

python examples/dqn.py
python examples/dqn.py --env_id Acrobot-v1
"""

import argparse
import copy
import inspect

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from rl_eval_callback import RLEvalCallback


class ReplayBuffer:
    """The latest transitions, each a tuple of arrays."""

    def __init__(self, capacity: int):
        self.capacity, self.added, self.columns = capacity, 0, []

    def add(self, *transition: np.ndarray) -> None:
        if not self.columns:
            self.columns = [np.empty((self.capacity, *part.shape), part.dtype) for part in transition]
        for column, part in zip(self.columns, transition, strict=True):
            column[self.added % self.capacity] = part
        self.added += 1

    def sample(self, size: int) -> list[torch.Tensor]:
        rows = np.random.randint(min(self.added, self.capacity), size=size)
        return [torch.from_numpy(column[rows]) for column in self.columns]


class DQN(L.LightningModule):
    """Each training step plays a little and learns from one batch. The `eval_*` hparams configure the callback."""

    def __init__(
        self,
        env_id: str = "CartPole-v1",
        total_env_steps: int = 60_000,
        env_steps_per_update: int = 4,
        warm_up_env_steps: int = 1_000,
        buffer_size: int = 50_000,
        batch_size: int = 128,
        learning_rate: float = 1e-3,
        gamma: float = 0.99,
        updates_per_target_copy: int = 100,
        exploration_env_steps: int = 10_000,
        final_epsilon: float = 0.05,
        seed: int = 0,
        eval_every_n_steps: int = 2_000,
        eval_num_episodes: int = 32,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.env = gym.make(env_id)
        size, self.choices = self.env.observation_space.shape[0], int(self.env.action_space.n)
        self.q = nn.Sequential(
            nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, self.choices)
        )
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.replay = ReplayBuffer(buffer_size)
        self.register_buffer("env_steps", torch.tensor(0))
        self.obs, _ = self.env.reset(seed=seed)

    def configure_callbacks(self):
        # The network gives Q-values, so the callback plays the highest and never explores.
        return RLEvalCallback(self.hparams.env_id, policy="q", step_counter="env_steps")

    def configure_optimizers(self):
        return torch.optim.Adam(self.q.parameters(), self.hparams.learning_rate)

    def train_dataloader(self):
        while True:
            yield 0  # Lightning fetches ahead, so the step itself plays and samples.

    @torch.no_grad()
    def play_step(self) -> None:
        epsilon = max(self.hparams.final_epsilon, 1 - self.env_steps.item() / self.hparams.exploration_env_steps)
        if np.random.rand() < epsilon:
            action = np.random.randint(self.choices)
        else:
            action = self.q(torch.as_tensor(self.obs, dtype=self.dtype, device=self.device)).argmax().item()
        next_obs, reward, terminated, truncated, _ = self.env.step(action)
        # A time limit is not the end of the task, so only `terminated` stops the bootstrap.
        goes_on = np.float32(not terminated)
        self.replay.add(np.float32(self.obs), np.int64(action), np.float32(reward), np.float32(next_obs), goes_on)
        self.obs = self.env.reset()[0] if terminated or truncated else next_obs
        self.env_steps += 1

    def training_step(self, batch, batch_idx):
        for _ in range(max(self.hparams.env_steps_per_update, self.hparams.warm_up_env_steps - self.replay.added)):
            self.play_step()
        if self.global_step % self.hparams.updates_per_target_copy == 0:
            self.target_q.load_state_dict(self.q.state_dict())

        sample = self.replay.sample(self.hparams.batch_size)
        obs, action, reward, next_obs, goes_on = (part.to(self.device) for part in sample)
        with torch.no_grad():
            next_value = self.target_q(next_obs).gather(1, self.q(next_obs).argmax(1, keepdim=True))[:, 0]
        value = self.q(obs).gather(1, action[:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(value, reward + self.hparams.gamma * goes_on * next_value)
        self.log("train/loss", loss)
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, parameter in inspect.signature(DQN).parameters.items():
        parser.add_argument(f"--{name}", type=parameter.annotation, default=parameter.default)
    args = parser.parse_args()

    L.seed_everything(args.seed)
    updates = 1 + max(args.total_env_steps - args.warm_up_env_steps, 0) // args.env_steps_per_update
    best = ModelCheckpoint(monitor="eval/avg_reward", mode="max")
    trainer = L.Trainer(accelerator="cpu", max_steps=updates, logger=CSVLogger("runs", "dqn"), callbacks=[best])
    trainer.fit(DQN(**vars(args)))
    print(f"\nBest eval/avg_reward: {best.best_model_score:.1f}, saved in {best.best_model_path}")


if __name__ == "__main__":
    main()
