"""Decide whether an env is played as single envs, one by one, or as one batch."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import gymnasium as gym
from gymnasium import vector, wrappers

from rl_eval_callback.envs.adapter import SingleAdapter, uses_box2d
from rl_eval_callback.envs.batch import LocalEnvs
from rl_eval_callback.envs.batched import BatchedEnv
from rl_eval_callback.envs.layers import batch_size, core_of, layers, remote_envs
from rl_eval_callback.envs.singles import SingleEnvs
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.vector import VectorAdapter
from rl_eval_callback.envs.wrappers import hiding_depth, is_statistics, keeps_reward, reshapes_reward
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import seed_generators
from rl_eval_callback.support.libraries import integration_of

IS_TRAININGS = (
    "The evaluation env is the training env, so evaluating would reset training's episodes. Pass an id or a function "
    "that builds a new env."
)
_STEPS_TO_LISTEN = 200


def open_envs(env: Env, source: EnvSource) -> LocalEnvs:
    """Make a batch from `env`, the first one that the source has given. On an error, `env` is closed."""
    try:
        if isinstance(env, gym.Env) and batch_size(env) is None:
            return _open_singles(env, source)
        return _open_sub_envs(env, source) or _open_batched(env, source)
    except BaseException:
        source.close(env)
        raise


def _open_singles(env: Env, source: EnvSource) -> LocalEnvs:
    settings, from_id = source.settings, source.spec is not None
    if not source.owned:
        return SingleEnvs(Slots([SingleAdapter(env, used=True)], None, source), 1, settings)
    size = _size(getattr(env, "observation_space", None))
    rows, fewer = (
        source.default_rows(size, way) if settings.batched else settings.num_envs or 1 for way in (False, True)
    )
    adapters = [SingleAdapter(env, from_id), *[None] * (rows - 1)]
    return SingleEnvs(
        Slots(adapters, lambda _, seed: SingleAdapter(source.build(seed), from_id), source),
        rows,
        settings,
        rows_of_a_round=fewer,
    )


def _open_batched(env: Env, source: EnvSource) -> LocalEnvs:
    adapt = integration_of(env).adapter(env) or integration_of(core_of(env)).adapter(env) or VectorAdapter
    from_id = source.spec is not None
    build = (lambda _, seed: adapt(source.build(seed), from_id)) if source.owned else None
    options = source.settings.reset_options
    if options is not None and not adapt.takes_options:
        raise EvalError(f"`reset_options` cannot reach {adapt.kind}. Pass the factory of a Gymnasium env as `env`.")
    if not isinstance(options, dict | None):
        raise EvalError(
            "This env is reset as a whole, so `reset_options` must be one dict. For options by episode, pass the "
            "factory of one single env as `env`, or give each dict its own entry in `tasks`."
        )
    return BatchedEnv(Slots([adapt(env, from_id)], build, source), source.settings.seed)


def _open_sub_envs(env: Env, source: EnvSource) -> LocalEnvs | None:
    """Split a vector env into single envs, or give None if it is to be played whole.

    A SyncVectorEnv is split if its wrappers are plain functions of a batch, and an AsyncVectorEnv only if it must be.
    """
    *outer, core = layers(env)
    is_remote = isinstance(core, vector.AsyncVectorEnv)
    hides_reward = is_remote and _probe_hidden_reward(env, source)
    is_sync = getattr(type(core), "step", None) is vector.SyncVectorEnv.step
    if not (hides_reward or (is_remote and source.must_split) or (is_sync and source.may_split)):
        return None
    if not all(map(_is_function_of_a_batch, outer)):
        if hides_reward:
            raise EvalError(
                "The AsyncVectorEnv's sub-envs reshape their rewards, and a custom vector wrapper keeps us from "
                "reading beneath them. Build the evaluation env as a SyncVectorEnv."
            )
        return None

    def build(row: int, seed: int) -> SingleAdapter:
        seed_generators(source.settings.seed + row)
        return SingleAdapter(core.env_fns[row]())

    split = replace(source, split=True, must_split=source.must_split or hides_reward)
    if is_remote:
        split = replace(split, given=None)  # These copies are ours, whoever built the vector env.
        envs = SingleEnvs(
            Slots([build(0, 0), *[None] * (core.num_envs - 1)], build, split), core.num_envs, source.settings, env
        )
        envs.starter.slots.also_close = lambda: source.close(env)
        return envs
    # Sub-envs that came from a generator can be built again only by the factory.
    can_build = source.owned and isinstance(core.env_fns, Sequence)
    if source.owned and not can_build and (uses_box2d(core.envs[0]) or source.takes("seed")):
        return None
    adapters = [SingleAdapter(each, used=not source.owned) for each in core.envs]
    return SingleEnvs(Slots(adapters, build if can_build else None, split), core.num_envs, source.settings, env)


def _size(space: gym.Space[object] | None) -> int:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return sum(map(_size, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return math.prod(getattr(space, "shape", None) or ())


def _is_function_of_a_batch(wrapper: Env) -> bool:
    cls = type(wrapper)
    if (
        is_statistics(cls)
        or reshapes_reward(cls)
        or cls in (wrappers.vector.NormalizeObservation, wrappers.vector.DictInfoToList)
    ):
        return True
    bases = (vector.VectorObservationWrapper, vector.VectorActionWrapper)
    return any(cls.step is base.step and cls.reset is base.reset for base in bases)


def _probe_hidden_reward(env: Env, source: EnvSource) -> bool:
    """Find out whether wrappers in subprocesses change the task's reward.

    Where their classes do not tell, a throwaway sub-env is built in this process and played at random.
    """
    remote = remote_envs(env)
    assert remote is not None
    classes = remote.wrapper_classes()
    if hiding_depth(classes) or all(map(keeps_reward, classes)):
        return hiding_depth(classes) > 0
    checks, lives = Checks(refuses=False), 0
    with suppress(Exception), closing(remote.vector.env_fns[0]()) as single, ExitStack() as stack:
        adapter, space = SingleAdapter(single), copy.deepcopy(single.action_space)
        adapter.enter(stack, checks)
        space.seed(0)
        adapter.reset(0, **source.reset_arguments(0))
        for _ in range(_STEPS_TO_LISTEN):
            if any(adapter.step(space.sample())[2:4]):
                adapter.reset(0, **source.reset_arguments(0))
        adapter.finish_episode(0)
        lives = adapter.lives_lost
    return bool(checks.notes or lives)
