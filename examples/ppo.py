"""PPO under Lightning, for discrete and continuous actions, scored by RLEvalCallback.

python examples/ppo.py
python examples/ppo.py --env_id Pendulum-v1 --total_env_steps 200000
"""

import argparse
import inspect
import os

import gymnasium as gym
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from requests.utils import get_netrc_auth
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from rl_eval_callback import RLEvalCallback


def make_env(env_id: str) -> gym.Env:
    """Builds the training envs and the evaluation envs."""
    env = gym.make(env_id)
    return gym.wrappers.ClipAction(env) if isinstance(env.action_space, gym.spaces.Box) else env


class RunningNormalizer(nn.Module):
    """The statistics are buffers, so checkpoints carry them."""

    def __init__(self, size: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.tensor(1e-4))

    def update(self, batch: torch.Tensor) -> None:
        share = len(batch) / (self.count + len(batch))
        shift = batch.mean(0) - self.mean
        self.var.copy_((1 - share) * self.var + share * batch.var(0, correction=0) + share * (1 - share) * shift**2)
        self.mean += share * shift
        self.count += len(batch)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return ((obs - self.mean) * torch.rsqrt(self.var + 1e-8)).clamp(-10, 10)


def mlp(inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    for layer, gain in zip(layers[::2], (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class PPO(L.LightningModule):
    """Each training step collects one rollout and learns from it. The `eval_*` hparams configure the callback."""

    def __init__(
        self,
        env_id: str = "CartPole-v1",
        num_envs: int = 16,
        rollout_steps: int = 128,
        total_env_steps: int = 100_000,
        passes: int = 10,
        minibatch_size: int = 256,
        learning_rate: float = 5e-4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip: float = 0.2,
        reward_scale: float = 0.1,
        seed: int = 0,
        eval_every_n_steps: int = 4_000,
        eval_num_episodes: int = 32,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.envs = gym.vector.SyncVectorEnv(
            [lambda: make_env(env_id)] * num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
        )
        size, space = self.envs.single_observation_space.shape[0], self.envs.single_action_space
        self.discrete = isinstance(space, gym.spaces.Discrete)
        actions = int(space.n) if self.discrete else space.shape[0]
        self.normalizer = RunningNormalizer(size)
        self.actor = mlp(size, actions, output_gain=0.01)  # Logits, or the mean action.
        self.critic = mlp(size, 1, output_gain=1.0)
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(actions))
        self.register_buffer("env_steps", torch.tensor(0))

    def configure_callbacks(self):
        return RLEvalCallback(
            make_env,
            env_kwargs={"env_id": self.hparams.env_id},
            policy="actor",
            normalizer="normalizer",
            step_counter="env_steps",
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate, eps=1e-5)

    def train_dataloader(self):
        return range(-(-self.hparams.total_env_steps // (self.hparams.num_envs * self.hparams.rollout_steps)))

    def on_train_start(self):
        self.obs, _ = self.envs.reset(seed=self.hparams.seed + self.global_rank * self.hparams.num_envs)

    def distribution(self, obs: torch.Tensor):
        output = self.actor(obs)
        return Categorical(logits=output) if self.discrete else Independent(Normal(output, self.log_std.exp()), 1)

    def tensor(self, array) -> torch.Tensor:
        return torch.as_tensor(array, dtype=self.dtype, device=self.device)

    @torch.no_grad()
    def collect(self):
        gamma, steps = self.hparams.gamma, []
        for _ in range(self.hparams.rollout_steps):
            self.normalizer.update(self.tensor(self.obs))
            obs = self.normalizer(self.tensor(self.obs))
            distribution = self.distribution(obs)
            action = distribution.sample()
            self.obs, reward, terminated, truncated, info = self.envs.step(action.cpu().numpy())
            reward = self.tensor(reward) * self.hparams.reward_scale
            for row in (truncated & ~terminated).nonzero()[0]:  # A time limit is not the end of the task.
                reward[row] += gamma * self.critic(self.normalizer(self.tensor(info["final_obs"][row])))[0]
            steps.append((obs, action, distribution.log_prob(action), reward, self.tensor(~(terminated | truncated))))
        self.env_steps += self.hparams.rollout_steps * self.hparams.num_envs

        obs, action, log_prob, reward, goes_on = map(torch.stack, zip(*steps, strict=True))
        value = self.critic(torch.cat([obs, self.normalizer(self.tensor(self.obs))[None]]))[..., 0]
        advantage = reward + gamma * goes_on * value[1:] - value[:-1]
        for step in reversed(range(len(steps) - 1)):
            advantage[step] += gamma * self.hparams.gae_lambda * goes_on[step] * advantage[step + 1]
        return [part.flatten(0, 1) for part in (obs, action, log_prob, advantage, advantage + value[:-1])]

    def training_step(self, batch, batch_idx):
        obs, action, old_log_prob, advantage, target = self.collect()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        optimizer, clip = self.optimizers(), self.hparams.clip
        for _ in range(self.hparams.passes):
            for rows in torch.randperm(len(obs), device=self.device).split(self.hparams.minibatch_size):
                ratio = (self.distribution(obs[rows]).log_prob(action[rows]) - old_log_prob[rows]).exp()
                gain = torch.min(ratio * advantage[rows], ratio.clamp(1 - clip, 1 + clip) * advantage[rows]).mean()
                value_loss = (self.critic(obs[rows])[:, 0] - target[rows]).square().mean()
                optimizer.zero_grad()
                self.manual_backward(0.5 * value_loss - gain)
                nn.utils.clip_grad_norm_(self.parameters(), 0.5)
                optimizer.step()
        self.log_dict({"train/gain": gain, "train/value_loss": value_loss})


def is_logged_in() -> bool:
    """`wandb login` keeps its key in .netrc. Asking W&B itself would fix its mode before the logger can set it."""
    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(os.environ.get("WANDB_API_KEY") or get_netrc_auth(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, parameter in inspect.signature(PPO).parameters.items():
        parser.add_argument(f"--{name}", type=parameter.annotation, default=parameter.default)
    hparams = vars(parser.parse_args())

    L.seed_everything(hparams["seed"])
    torch.set_num_threads(1)  # Networks this small only lose by more.
    logger = WandbLogger(project="rl-eval-demo", save_dir="runs", offline=not is_logged_in())
    best = ModelCheckpoint(monitor="eval/avg_reward", mode="max")
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=logger, callbacks=[best], log_every_n_steps=1)
    trainer.fit(PPO(**hparams))

    run = logger.experiment
    folder, url = run.settings.sync_dir, None if run.offline else run.url
    run.finish()
    print(f"\nBest eval/avg_reward: {best.best_model_score:.1f}, saved in {best.best_model_path}")
    if url:
        print(f"View the run at {url}")
    else:
        print(f"View the run here:  wandb leet {folder}\nOr upload it:       wandb login && wandb sync {folder}")


if __name__ == "__main__":
    main()
