"""However the episodes are laid out and shared, the records are those of a plain loop."""

from functools import partial
from unittest import mock

import gymnasium as gym
from hypothesis import given
from hypothesis import strategies as st

from rl_eval_callback import Episode
from rl_eval_callback.checks.of_envs import checked_provider
from rl_eval_callback.checks.of_policies import AllPolicyChecks
from rl_eval_callback.envs import batched
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.jobs import Job, Shard
from rl_eval_callback.rollout.outcome import merge
from rl_eval_callback.rollout.player import Player
from rl_eval_callback.settings import Settings
from tests.fakes import MODES, Corridor, Opaque, TensorCorridor, sync, zeros

LAYOUTS = {
    "dense": lambda t, length: {"success": (t + length) % 3 == 0, "cost": t * 0.5, "metrics": {"size": length * 1.0}},
    "last-only": lambda t, length: {"is_success": length % 2 == 0, "cost": 1.0} if t == length else {},
    "some-rows": lambda t, length: {"success": t == 2, "cost": 2.0, "metrics": {"t": t}} if length % 2 else {},
    "silent": lambda t, length: {},
}


def expected_episode(index, seed, lengths, layout, cap):
    length = lengths[(seed + index) % len(lengths)]
    infos = [layout(t, length) for t in range(1, min(length, cap) + 1)]
    flags = [info.get("success", info.get("is_success")) for info in infos]
    costs = [info["cost"] for info in infos if "cost" in info]
    values = {**infos[-1].get("metrics", {}), **({"cost": sum(costs)} if costs else {})}
    once = None if set(flags) == {None} else any(flags)
    ended = "terminated" if length <= cap else "capped"
    return Episode(index, seed + index, float(len(infos)), len(infos), ended, flags[-1], values, once)


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=7),
    rows=st.integers(1, 5),
    episodes=st.integers(1, 13),
    seed=st.integers(0, 99),
    cap=st.integers(1, 10),
    mode=st.sampled_from(MODES),
    layout=st.sampled_from(list(LAYOUTS)),
    form=st.sampled_from(["factory", "sync", "opaque", "list-info", "tensor", "accelerator"]),
    workers_by_rank=st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_records_equal_those_of_a_plain_loop(lengths, rows, episodes, seed, cap, mode, layout, form, workers_by_rank):
    info = LAYOUTS["dense" if form in ("tensor", "accelerator") else layout]
    make = partial(Corridor, lengths, info)
    env = {
        "factory": make,
        "sync": lambda: sync(make, rows, mode),
        "opaque": lambda: Opaque(sync(make, rows, mode)),
        "list-info": lambda: gym.wrappers.vector.DictInfoToList(Opaque(sync(make, rows))),
        "tensor": lambda: TensorCorridor(rows, lengths, info),
        "accelerator": lambda: TensorCorridor(rows, lengths, info),
    }[form]
    settings = Settings(
        num_episodes=episodes, num_envs=rows, seed=seed, max_episode_steps=cap, info_keys={"cost": "sum"}
    )
    shares = [
        Shard().part(rank, len(workers_by_rank)).part(worker, workers)
        for rank, workers in enumerate(workers_by_rank)
        for worker in range(workers)
    ]
    # The CPU stands in for an accelerator, whose accounts are kept in tensors.
    with mock.patch.object(batched, "HOST_DEVICES", () if form == "accelerator" else batched.HOST_DEVICES):
        outcome = merge(
            [
                Player(checked_provider(EnvSource.of(env, settings)), settings, None, AllPolicyChecks()).play(
                    Agent.of(zeros), Job(share)
                )
                for share in shares
            ]
        )
    assert [each for _, each in sorted(outcome.episodes.items())] == [
        expected_episode(index, seed, lengths, info, cap) for index in range(episodes)
    ]
