"""Gymnasium's single envs, and the vector envs whose sub-envs we can play one by one."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium import vector

from rl_eval_callback import trees
from rl_eval_callback.envs.gymnasium_batch import batch_size
from rl_eval_callback.envs.individual import IndividualRows
from rl_eval_callback.envs.layers import RemoteMembers, layers
from rl_eval_callback.envs.protocol import Rows
from rl_eval_callback.envs.raw_reward import raw_depth
from rl_eval_callback.envs.seats import Seat, Seats, uses_box2d
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, patched
from rl_eval_callback.isolation.generators import seed_generators


def open_single(env: Any, source: EnvSource) -> Rows | None:
    if not is_a(env, "Env") or (batch_size(env) is not None and not is_a(env, "CPUGymWrapper")):
        return None
    if not source.owned:
        return IndividualRows(Seats([env], owned=False), source.settings)
    rows = source.settings.default_rows(_size(env.observation_space))
    seats = Seats(
        [env] + [None] * (rows - 1),
        lambda row, seed: source.build(seed),
        owned=True,
        built_from_seed=source.takes("seed"),
    )
    return IndividualRows(seats, source.settings)


def open_sub_envs(env: Any, source: EnvSource) -> Rows | None:
    """A SyncVectorEnv under wrappers that are functions of a batch, or an AsyncVectorEnv that hides its reward."""
    *wrappers, core = layers(env)
    remote = RemoteMembers.of(env) if isinstance(core, vector.AsyncVectorEnv) else None
    hides_reward = remote is not None and raw_depth(remote.wrapper_classes()) > 0
    if not hides_reward and getattr(type(core), "step", None) is not vector.SyncVectorEnv.step:
        return None
    if not all(map(_can_be_peeled, wrappers)) or _keeps_a_reward_wrapper(wrappers):
        if hides_reward:
            raise EvalError(
                "The AsyncVectorEnv's sub-envs reshape their rewards, and a custom vector wrapper keeps us from "
                "reading beneath them. Build the evaluation env as a SyncVectorEnv."
            )
        return None

    def build(row: int, seed: int) -> Any:
        seed_generators(source.settings.seed + row)
        return core.env_fns[row]()

    if hides_reward:
        seats = Seats([build(0, 0)] + [None] * (core.num_envs - 1), build, owned=True)
    elif source.takes("seed") and not _follows_seed(core.envs[0], source.settings.seed):
        return None  # Only the factory can seed it, a whole round at a time.
    elif source.owned and not isinstance(core.env_fns, Sequence):
        if uses_box2d(core.envs[0]):
            return None  # Its sub-envs came from a generator, so only the factory can build them again.
        seats = Seats(core.envs, owned=True)
    else:
        seats = Seats(core.envs, build if source.owned else None, owned=source.owned)
    observe: list[Callable[[Any], Any]] = [
        wrapper.observations for wrapper in reversed(wrappers) if isinstance(wrapper, vector.VectorObservationWrapper)
    ]
    act = [wrapper.actions for wrapper in wrappers if isinstance(wrapper, vector.VectorActionWrapper)]
    rows = IndividualRows(seats, source.settings, env, observe, act, env.single_action_space)
    if source.owned and hides_reward:
        rows.close_also = env.close
    return rows


def _size(space: gym.Space[Any]) -> int:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return sum(map(_size, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return math.prod(space.shape or ())


def _can_be_peeled(wrapper: Any) -> bool:
    cls = type(wrapper)
    if cls.__module__.startswith("gymnasium.") and is_a(
        wrapper, "RecordEpisodeStatistics", "NormalizeReward", "NormalizeObservation", "DictInfoToList"
    ):
        return True
    bases = (vector.VectorObservationWrapper, vector.VectorActionWrapper, vector.VectorRewardWrapper)
    return any(cls.step is base.step and cls.reset is base.reset for base in bases)


def _keeps_a_reward_wrapper(wrappers: list[Any]) -> bool:
    """One beneath the statistics wrapper is part of the task."""
    beneath = wrappers[raw_depth([type(wrapper) for wrapper in wrappers]) :]
    return any(isinstance(wrapper, vector.VectorRewardWrapper) for wrapper in beneath)


def _follows_seed(env: Any, seed: int) -> bool:
    def hold_statistics(env: Any, stack: ExitStack) -> None:
        for layer in layers(env):
            if "obs_rms" in vars(layer):
                stack.enter_context(patched(layer, "update_running_mean", False))

    seat = Seat(env, hold_statistics)
    with seat.patches:
        return trees.same(trees.stack([seat.reset(seed)[0]]), trees.stack([seat.reset(seed)[0]]))
