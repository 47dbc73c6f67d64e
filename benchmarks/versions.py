"""This checkout beside another version of the package: are the bits the same, and which is faster?

Run `python -m benchmarks.versions FOLDER [WORD...]`, where the folder holds only the other `rl_eval_callback`. Words
choose the workloads by their names.
"""

import gc
import multiprocessing
import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.timing import ms, ratio

SECONDS_FOR_EACH, FEWEST_ROUNDS = 12, 7


def workloads():
    """Each gives a policy, a normalizer, an env and settings."""
    import envpool
    from metaworld.env_dict import MT10_V3
    from torch import nn
    from torch.distributions import Beta, Categorical, Normal

    from benchmarks import costly, untuned
    from benchmarks.overheads import PointMass
    from benchmarks.peers import maker
    from benchmarks.policies import trained
    from benchmarks.workloads import Uneven, meta_world
    from examples.ppo import mlp

    def small(env_id, episodes, env=None, **settings):
        return *trained(env_id), env or env_id, {"num_episodes": episodes, **settings}

    def pool(num_envs, seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    def planner():
        return nn.Sequential(nn.Flatten(), mlp(6, 8, 1.0), nn.Unflatten(1, (8, 1)))

    class Distribution(nn.Module):
        def __init__(self, inputs, outputs, make):
            super().__init__()
            self.net, self.make = mlp(inputs, outputs, 1.0), make

        def forward(self, obs):
            return self.make(self.net(obs))

    sampled = {"deterministic": False, "max_episode_steps": 200}
    tasks = {"tasks": {name: partial(meta_world, name) for name in MT10_V3}, "num_episodes": 5}
    cheetah = partial(maker("HalfCheetah-v5"), max_episode_steps=300)
    metric = {"episode_metrics": {"top": lambda episode: episode["reward"].max()}}
    return {
        "CartPole": partial(small, "CartPole-v1", 64),
        "CartPole, 2 workers": partial(small, "CartPole-v1", 64, num_workers=2),
        "CartPole, 5 episodes": partial(small, "CartPole-v1", 5),
        "CartPole untrained": lambda: (mlp(4, 2, 1.0), None, "CartPole-v1", {"num_episodes": 5000}),
        "Hopper": partial(small, "Hopper-v5", 32),
        "Hopper, 2 workers": partial(small, "Hopper-v5", 32, num_workers=2),
        "HalfCheetah": partial(small, "HalfCheetah-v5", 16),
        "LunarLander": partial(small, "LunarLander-v3", 32),
        "EnvPool": partial(small, "CartPole-v1", 32, pool),
        "A tensor env": lambda: (mlp(8, 4, 1.0), None, PointMass, {"num_episodes": 4096, "num_envs": 4096}),
        "A transformer": lambda: (costly.Transformer(), None, Uneven, {}),
        "A transformer that samples": lambda: (costly.Samples(), None, Uneven, {"deterministic": False}),
        "A denoiser that samples": lambda: (costly.Denoiser(), None, Uneven, {"deterministic": False}),
        "A Gaussian that samples": lambda: (
            Distribution(3, 1, partial(Normal, scale=1.0)),
            None,
            "Pendulum-v1",
            sampled,
        ),
        "A Beta that samples": lambda: (Distribution(3, 1, lambda x: Beta(x.exp(), 2.0)), None, "Pendulum-v1", sampled),
        "A Categorical that samples": lambda: (
            Distribution(6, 3, lambda x: Categorical(logits=x)),
            None,
            "Acrobot-v1",
            sampled,
        ),
        "8 episodes that it samples": lambda: (
            Distribution(3, 1, partial(Normal, scale=1.0)),
            None,
            "Pendulum-v1",
            sampled | {"num_episodes": 8},
        ),
        "A CNN": lambda: (costly.Cnn(), None, partial(Uneven, pixels=True), {}),
        "A 3x1024 MLP": lambda: (costly.wide_mlp(17, 6, 1024), None, cheetah, {}),
        "Breakout": lambda: (untuned.Cnn(), None, untuned.make_atari, {"num_episodes": 8}),
        "Meta-World MT10": lambda: (costly.wide_mlp(39, 4, 256), None, None, tasks),
        "A GRU": lambda: (untuned.Recurrent(), None, "Pendulum-v1", {}),
        "A memory with reset()": lambda: (untuned.Smoothed(mlp(3, 1, 1.0)), None, "Pendulum-v1", {}),
        "History and chunks": lambda: (planner(), None, "Pendulum-v1", {"n_obs_steps": 2, "n_action_steps": 4}),
        "An episode metric": lambda: (mlp(3, 1, 1.0), None, "Pendulum-v1", metric),
    }


def serve(folder, pipe):
    """Evaluates each workload that it is sent the name of, with the package in that folder."""
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    import torch

    import rl_eval_callback

    assert Path(rl_eval_callback.__file__).is_relative_to(folder)
    table, latest, evaluator = workloads(), None, None
    pipe.send(list(table))
    for name in iter(pipe.recv, None):
        if name != latest:
            evaluator and evaluator.close()
            torch.manual_seed(0)
            policy, normalizer, env, settings = table[latest := name]()
            evaluator = rl_eval_callback.Evaluator(env, clip_actions=False, **settings)
        gc.collect()
        started = time.perf_counter()
        result = evaluator.evaluate(policy, normalizer)
        pipe.send((time.perf_counter() - started, [(each.reward, each.length, each.info) for each in result.episodes]))
    evaluator and evaluator.close()


def compare(name, pipes):
    def evaluate(pipe):
        pipe.send(name)
        return pipe.recv()

    scores = [evaluate(pipe)[1] for _ in range(2) for pipe in pipes]
    seconds, deadline = {pipe: [] for pipe in pipes}, time.monotonic() + SECONDS_FOR_EACH
    while time.monotonic() < deadline or len(seconds[pipes[0]]) < FEWEST_ROUNDS:
        for pipe in (*pipes, *reversed(pipes)):
            seconds[pipe].append(evaluate(pipe)[0])
    ours, theirs = seconds.values()
    bits = "the same bits" if all(each == scores[0] for each in scores) else "OTHER BITS"
    print(f"  {name:28} {ms(ours):7.1f} ms, {ratio(ours, theirs):.3f}x the other's time, {bits}", flush=True)


def side_by_side(serve, compare, other, *words):
    """One process `serve`s this checkout, and one the other version."""
    context, pipes, servers = multiprocessing.get_context("spawn"), [], []
    for folder in (Path.cwd(), Path(other).resolve()):
        ours, theirs = context.Pipe()
        servers.append(context.Process(target=serve, args=(str(folder), theirs)))
        servers[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        names, _ = (pipe.recv() for pipe in pipes)
        for name in names:
            if not words or any(word in name for word in words):
                compare(name, pipes)
    finally:
        for pipe, server in zip(pipes, servers, strict=True):
            with suppress(BrokenPipeError):  # It has died, and the other must still be stopped.
                pipe.send(None)
            server.join()


if __name__ == "__main__":
    side_by_side(serve, compare, *sys.argv[1:])
