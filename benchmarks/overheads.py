"""What we add: for each env step, to a tensor env, to training in the background, and to an idle batch."""

import os
import statistics
import time
import timeit
import tracemalloc
from functools import partial
from tempfile import TemporaryDirectory

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from benchmarks.peers import acting, maker, on_arrays, replay, scripts_of
from benchmarks.policies import QUIET, trained
from benchmarks.timing import in_turns, ms, ratio, with_threads
from examples.ppo import mlp
from rl_eval_callback import Episode, Evaluator, RLEvalCallback


class Free(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)
    outcome = np.zeros(4, np.float32), 1.0, False, False, {}

    def reset(self, *, seed=None, options=None):
        return self.outcome[0], {}

    def step(self, action):
        return self.outcome


def per_env_step(rounds):
    scores = torch.zeros(32, 2)
    with Evaluator(Free, num_episodes=64, max_episode_steps=500) as evaluator:
        seconds = in_turns({"ours": partial(evaluator.evaluate, lambda obs: scores)}, rounds)["ours"]
    print(f"  An env and a policy that cost nothing: {ms(seconds) / 32:.2f} µs for each env step")
    for env_id, episodes in {"CartPole-v1": 64, "HalfCheetah-v5": 16}.items():
        actor, normalizer = trained(env_id)
        act = on_arrays(acting(actor, normalizer, env_id == "CartPole-v1"))
        scripts = scripts_of(maker(env_id), act, episodes)
        env_steps, steps = partial(replay, maker(env_id)(), scripts, range(episodes)), sum(map(len, scripts))
        rows = min(episodes, 32)
        batch = torch.zeros(rows, len(normalizer.mean))

        @torch.no_grad()
        def policy_alone(actor=actor, normalizer=normalizer, batch=batch, calls=steps // rows):
            for _ in range(calls):
                actor(normalizer(batch))

        with Evaluator(env_id, clip_actions=False, num_episodes=episodes) as evaluator:
            ours = partial(evaluator.evaluate, actor, normalizer)
            seconds = in_turns(
                {"ours": ours, "env": env_steps, "policy": partial(with_threads, 1, policy_alone)}, rounds
            )
        rest = statistics.median(ours - env - policy for ours, env, policy in zip(*seconds.values(), strict=True))
        print(f"  {env_id}: {1e6 * rest / steps:.2f} µs for each env step beyond the env and the policy")


class PointMass:
    single_action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, num_envs, length=200):
        self.num_envs, self.length = num_envs, length

    def reset(self, *, seed=None, options=None):
        self.state = torch.randn(self.num_envs, 8, generator=torch.Generator().manual_seed(seed))
        self.steps = torch.zeros(self.num_envs, dtype=torch.int64)
        return self.state, {}

    def step(self, actions):
        velocity = self.state[:, 4:] + 0.05 * actions.clamp(-1, 1)
        self.state = torch.cat([self.state[:, :4] + 0.05 * velocity, velocity], 1)
        self.steps += 1
        distance = self.state[:, :4].norm(dim=1)
        return self.state, -distance, distance < 0.3, self.steps >= self.length, {"success": distance < 0.3}


def tensor_env(rounds):
    env, policy = PointMass(4096), mlp(8, 4, 1.0)

    @torch.no_grad()
    def bare():
        obs, _ = env.reset(seed=0)
        for _ in range(env.length):
            obs = env.step(policy(obs))[0]

    with Evaluator(env, clip_actions=False, num_episodes=4096) as evaluator:
        contenders = {"ours": partial(evaluator.evaluate, policy), "one": partial(with_threads, 1, bare), "all": bare}
        seconds = in_turns(contenders, rounds)
    print(
        f"  Tensor env, 4096 rows: {ms(seconds['ours']):.0f} ms; {ratio(seconds['ours'], seconds['one']):.3f}x a bare "
        f"loop on one thread, {ratio(seconds['ours'], seconds['all']):.2f}x one on {torch.get_num_threads()}"
    )


class Idle(L.LightningModule):
    """Waits in each step, as for a GPU, so that the worker has a core."""

    def __init__(self, actor, wait):
        super().__init__()
        self.actor, self.wait, self.knob = actor, wait, nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        time.sleep(self.wait)
        return self.knob * 1

    def configure_optimizers(self):
        return torch.optim.SGD([self.knob], lr=0.1)


class Timed(RLEvalCallback):
    def on_train_batch_end(self, *arguments):
        started = time.perf_counter()
        super().on_train_batch_end(*arguments)
        self.__dict__.setdefault("seconds", []).append(time.perf_counter() - started)


def lost_to_each_evaluation(actor, evaluations, background, saver=False, wandb=False):
    """Seconds in our hook over one interval, which holds one snapshot and one report."""
    interval, wait = (4, 0.6) if background else (1, 0)
    callback = Timed(
        "HalfCheetah-v5",
        clip_actions=False,
        policy="actor",
        num_episodes=16,
        every_n_steps=interval,
        background=background,
    )
    with TemporaryDirectory() as folder:
        savers = [ModelCheckpoint(folder, monitor="eval/avg_reward", mode="max")] if saver else []
        logger = wandb and WandbLogger(save_dir=folder)
        options = QUIET | {"enable_checkpointing": saver, "logger": logger}
        trainer = L.Trainer(callbacks=[callback, *savers], max_epochs=1, **options)
        trainer.fit(Idle(actor, wait), range((evaluations + 3) * interval))
        if logger:
            logger.experiment.finish()
    return np.reshape(callback.seconds, (-1, interval)).sum(1)[3:]


def background(rounds):
    small = mlp(17, 6, 1.0)
    large = nn.Sequential(nn.Linear(17, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 6))
    for name, actor in {"64x64": small, "1M parameters": large}.items():
        blocking, lost = (ms(lost_to_each_evaluation(actor, rounds, flag)) for flag in (False, True))
        saving, logging = (
            ms(lost_to_each_evaluation(actor, rounds, True, **{flag: True})) for flag in ("saver", "wandb")
        )
        print(
            f"  Background, {name}: training loses {lost:.1f} ms, 1/{blocking / lost:.0f} of a blocking evaluation; "
            f"{saving:.1f} ms with ModelCheckpoint, {logging:.1f} ms with W&B"
        )


def idle_batch():
    class Measures(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index != 30:  # In the first batches it listens for a training env.
                return
            hook = partial(callback.on_train_batch_end, trainer, module, None, None, 0)
            print(f"  A batch with no evaluation due: {min(timeit.repeat(hook, number=10_000)) * 100:.2f} µs")

    callback = RLEvalCallback("CartPole-v1", policy="actor")
    L.Trainer(callbacks=[callback, Measures()], max_steps=31, **QUIET).fit(Idle(mlp(4, 2, 1.0), 0), range(99))


class SaysItsTime(Timed):
    def on_fit_end(self, trainer, module):
        if trainer.is_global_zero:
            print(f"  The same on two ranks, between real batches: {1000 * ms(self.seconds[100:]):.0f} µs", flush=True)


def idle_batch_on_two_ranks():
    """The median over real batches, since what is timed is whether the ranks wait for each other."""
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    callback, module = SaysItsTime("CartPole-v1", policy="actor"), Idle(mlp(4, 2, 1.0).requires_grad_(False), 0)
    trainer = L.Trainer(callbacks=[callback], max_steps=900, strategy="ddp_spawn", devices=2, **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(range(2000)))


def scaling(rounds):
    policy, peaks, contenders = mlp(3, 1, 1.0), {}, {}
    for name, (episodes, length) in {"base": (32, 200), "episodes": (320, 200), "length": (32, 2000)}.items():
        evaluator = Evaluator(
            "Pendulum-v1", clip_actions=False, num_episodes=episodes, env_kwargs={"max_episode_steps": length}
        )
        contenders[name] = partial(evaluator.evaluate, policy)
    seconds = in_turns(contenders, rounds)
    for name in ("base", "length"):
        tracemalloc.start()
        contenders[name]()
        peaks[name] = tracemalloc.get_traced_memory()[1] / 1024
        tracemalloc.stop()
    print(
        f"  10x the episodes: {ratio(seconds['episodes'], seconds['base']):.1f}x the time. 10x the length: "
        f"{ratio(seconds['length'], seconds['base']):.1f}x, memory {peaks['base']:.0f} to {peaks['length']:.0f} KiB"
    )


def metrics():
    from rl_eval_callback.rollout.metrics import summarize  # Not above, since `versions` runs other layouts too.

    episodes = [Episode(index, index, index**1.5, 9, "terminated", index > 9, {}, True) for index in range(32)]
    seconds = min(timeit.repeat(partial(summarize, episodes), number=100)) / 100
    print(f"  All metrics and intervals of 32 episodes: {1000 * seconds:.2f} ms")


def run(rounds):
    print("\nOverheads")
    per_env_step(rounds)
    tensor_env(rounds)
    idle_batch()
    idle_batch_on_two_ranks()
    metrics()
    scaling(rounds)
    background(rounds)
