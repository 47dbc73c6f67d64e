"""What task an env is, in a form that can be compared and sent to another process."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import gymnasium as gym

from rl_eval_callback.envs.layers import all_layers, cores, env_name, remote_envs, spec_of
from rl_eval_callback.envs.wrappers import InputWrapper, input_wrappers
from rl_eval_callback.support.foreign import Env, has_library_class, parameters_of
from rl_eval_callback.support.trees import Array

_NOT_OF_THE_TASK = ("render", "camera", "seed", "num_envs", "device", "max_episode_steps")
_PLAIN = (bool, int, float, str, tuple, list, type(None))


@dataclass(frozen=True)
class Task:
    name: str
    """The registered id, or the class."""
    arguments: dict[str, str]
    """The constructor's arguments that differ from their defaults, each as text."""
    wrappers: tuple[InputWrapper, ...] = ()
    chosen: frozenset[str] | None = None
    """The arguments that were set on purpose, even if to their defaults. None if that cannot be seen."""

    @classmethod
    def of(cls, env: Env, normalizer: object = None) -> Self:
        wrappers = tuple(input_wrappers(env, normalizer))
        remote, core = remote_envs(env), all_layers(env, rows=1)[-1]
        spec = remote.specs()[0] if remote is not None and remote.has("spec") else spec_of(core)
        if spec is None:
            return cls(env_name(env), arguments_of(core), wrappers)
        registered = gym.registry.get(spec.id)
        chosen = frozenset(spec.kwargs.keys() - (registered.kwargs if registered else {}).keys())
        return cls(spec.id, arguments_of(core) if remote is None else arguments_in(spec), wrappers, chosen)


class HeldMean(NamedTuple):
    """An array that may be the mean by which training's observations, or its actions, are normalized."""

    path: str
    name: str
    """The name of the attribute that holds it."""
    array: Array
    advice: str
    """A sentence that tells the user how to have it applied."""
    of_actions: bool = False
    is_loose: bool = False
    """Whether it is in no normalizer, and so may well be applied in another form."""


@dataclass(frozen=True)
class Training:
    """What is known of the training side."""

    tasks: tuple[Task, ...] = ()
    """The task of the env that training steps or, until that is known, of each env that may be the one."""
    cores: frozenset[int] = frozenset()
    """The identities of the envs that are taken to be training's."""
    means: tuple[HeldMean, ...] = ()

    @classmethod
    def of(cls, envs: Iterable[Env], normalizer: object = None) -> Self:
        envs = list(envs)
        return cls(
            tuple(Task.of(env, normalizer) for env in envs), frozenset(core for env in envs for core in cores(env))
        )


def arguments_of(core: Env) -> dict[str, str]:
    """The arguments that differ from their defaults, from the env's spec or else from its attributes."""
    parameters = {} if has_library_class(core) and not spec_of(core) else parameters_of(type(core))
    defaults = {name: each.default for name, each in parameters.items()}
    if spec := spec_of(core):
        return arguments_in(spec, defaults)
    held = {name: value for name, value in vars(core).items() if name in defaults and isinstance(value, _PLAIN)}
    return _differing(held, defaults)


def arguments_in(spec: gym.envs.registration.EnvSpec, defaults: Mapping[str, Any] | None = None) -> dict[str, str]:
    registered = gym.registry.get(spec.id)
    return _differing(spec.kwargs, {**(defaults or {}), **(registered.kwargs if registered else {})})


def _differing(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, str]:
    ignored = (*_NOT_OF_THE_TASK, "width", "height") if given.get("render_mode") else _NOT_OF_THE_TASK
    texts = {name: repr(value) for name, value in given.items() if not any(word in name for word in ignored)}
    return {name: text for name, text in texts.items() if name not in defaults or text != repr(defaults[name])}
