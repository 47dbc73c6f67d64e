"""Behaviour cloning of Meta-World's scripted experts on three tasks, scored by RLEvalCallback.

pip install metaworld
python examples/behavior_cloning.py
"""

import argparse
import inspect
import os
import warnings

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
from metaworld.policies import ENV_POLICY_MAP
from metaworld.wrappers import AutoTerminateOnSuccessWrapper, OneHotWrapper
from requests.utils import get_netrc_auth
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rl_eval_callback import RLEvalCallback

TASKS = ["drawer-open", "push", "pick-place"]
STATE_SIZE, ACTION_SIZE = 39, 4
HISTORY, HORIZON, PLAYED = 2, 8, 4  # The policy sees 2 observations and plans 8 actions, of which 4 are played.


class LayoutFromSeed(gym.Wrapper):
    """Meta-World ignores the reset seed, and its benchmarks repeat 50 layouts. Here each seed gives a new one."""

    def __init__(self, env: gym.Env):
        super().__init__(env)
        self.unwrapped._freeze_rand_vec, self.unwrapped.seeded_rand_vec = False, True

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.unwrapped.seed(seed)
        return self.env.reset(options=options)


def make_env(task: str) -> gym.Env:
    """Builds the experts' envs and the evaluation envs. As in Meta-World's own evaluation, success ends an episode."""
    env = LayoutFromSeed(ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"]())
    env = gym.wrappers.TimeLimit(AutoTerminateOnSuccessWrapper(env), 150)
    return OneHotWrapper(env, TASKS.index(task), len(TASKS))


def demonstrate(episodes: int, noise: float = 0.2) -> TensorDataset:
    """Pairs of a history and the expert's next actions, from seeds far below those of any evaluation."""
    warnings.filterwarnings("ignore", "Constant", module="metaworld")  # The experts count on being clipped.
    histories, chunks = [], []
    for task in TASKS:
        env, expert = make_env(task), ENV_POLICY_MAP[f"{task}-v3"]()
        for seed in range(episodes):
            observations, actions, done = [env.reset(seed=seed)[0]] * HISTORY, [], False
            while not done:
                actions.append(expert.get_action(observations[-1][:STATE_SIZE].copy()).clip(-1, 1))
                # The hand is shaken, so that the data also shows how to recover.
                observation, _, terminated, truncated, _ = env.step(np.random.normal(actions[-1], noise).clip(-1, 1))
                observations.append(observation)
                done = terminated or truncated
            padded = actions + actions[-1:] * HORIZON
            histories += [observations[step : step + HISTORY] for step in range(len(actions))]
            chunks += [padded[step : step + HORIZON] for step in range(len(actions))]
        env.close()
    return TensorDataset(*(torch.tensor(np.array(each), dtype=torch.float32) for each in (histories, chunks)))


class ChunkingPolicy(nn.Module):
    """From `[rows, HISTORY, observation]` to `[rows, HORIZON, action]`."""

    def __init__(self, width: int):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Flatten(), nn.Linear(HISTORY * (STATE_SIZE + len(TASKS) + 6), width), nn.ReLU()),
            *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
            *(nn.Linear(width, HORIZON * ACTION_SIZE), nn.Unflatten(1, (HORIZON, ACTION_SIZE))),
        )

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        hand, thing, goal = history[..., :3], history[..., 4:7], history[..., 36:39]
        # A grasp turns on centimetres, which positions in metres all but hide.
        return self.layers(torch.cat([history, 20 * (thing - hand), 10 * (goal - thing)], -1)).tanh()


class BehaviorCloning(L.LightningModule):
    """The `eval_*` hparams configure the callback."""

    def __init__(
        self,
        demonstrations: int = 100,
        steps: int = 3_000,
        width: int = 256,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
        ema_decay: float = 0.99,
        seed: int = 0,
        eval_every_n_steps: int = 250,
        eval_num_episodes: int = 20,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.policy = ChunkingPolicy(width)

    def configure_callbacks(self):
        evaluation = RLEvalCallback(
            make_env,
            tasks={task: {"env_kwargs": {"task": task}} for task in TASKS},
            policy="policy",
            n_obs_steps=HISTORY,
            n_action_steps=PLAYED,
            num_envs=4,  # For each task. A simulator is slow to build and holds some 20 MB.
        )
        return [EMAWeightAveraging(decay=self.hparams.ema_decay), evaluation]  # The average is what gets scored.

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)

    def train_dataloader(self):
        return DataLoader(demonstrate(self.hparams.demonstrations), self.hparams.batch_size, shuffle=True)

    def training_step(self, batch, batch_idx):
        history, chunk = batch
        loss = nn.functional.mse_loss(self.policy(history), chunk)
        self.log("train/loss", loss)
        return loss

    def test_dataloader(self):
        return [0]

    def test_step(self, batch, batch_idx):
        """Lightning runs no test without this method and one batch. The callback plays the episodes."""


def is_logged_in() -> bool:
    """`wandb login` keeps its key in .netrc. Asking W&B itself would fix its mode before the logger can set it."""
    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(os.environ.get("WANDB_API_KEY") or get_netrc_auth(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, parameter in inspect.signature(BehaviorCloning).parameters.items():
        parser.add_argument(f"--{name}", type=parameter.annotation, default=parameter.default)
    hparams = vars(parser.parse_args())

    L.seed_everything(hparams["seed"])
    torch.set_num_threads(1)  # Networks this small only lose by more.
    logger = WandbLogger(project="rl-eval-demo", save_dir="runs", offline=not is_logged_in())
    best = ModelCheckpoint(monitor="eval/success_rate", mode="max")
    trainer = L.Trainer(accelerator="cpu", max_steps=hparams["steps"], logger=logger, callbacks=[best])
    module = BehaviorCloning(**hparams)
    trainer.fit(module)
    # The best of several scores is partly luck. The test plays that checkpoint on starts that had no say in it.
    (scores,) = trainer.test(module, ckpt_path="best", verbose=False)

    run = logger.experiment
    folder, url = run.settings.sync_dir, None if run.offline else run.url
    run.finish()
    print(f"\nBest eval/success_rate: {best.best_model_score:.0%}, saved in {best.best_model_path}")
    by_task = ", ".join(f"{task} {scores[f'eval_test/{task}/success_rate']:.0%}" for task in TASKS)
    print(f"On unseen starts: {scores['eval_test/success_rate']:.0%} ({by_task})")
    if url:
        print(f"View the run at {url}")
    else:
        print(f"View the run here:  wandb leet {folder}\nOr upload it:       wandb login && wandb sync {folder}")


if __name__ == "__main__":
    main()
