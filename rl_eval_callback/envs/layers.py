"""Look through an env's wrappers, at vector level and inside each sub-env."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import gymnasium as gym

from rl_eval_callback.envs import torchrl_transforms
from rl_eval_callback.foreign import is_a, is_env, lineage

NORMALIZERS = frozenset({"NormalizeObservation", "VecNormalize"}) | torchrl_transforms.NORMALIZERS

_TRANSFORMS = frozenset(
    {"ObservationWrapper", "ActionWrapper", "VectorObservationWrapper", "VectorActionWrapper", "VecNormalize"}
)
_TRANSFORM_NAMES = re.compile(r"Observation|Action|Frame|Skip|Atari")
_ENVPOOL_NO_LIMIT = 2**31 - 1


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, ending with the env they wrap."""
    chain = [env]
    while True:
        # Through `vars`, since wrappers forward attributes that they do not have.
        attributes = getattr(chain[-1], "__dict__", {})
        inner = [attributes[name] for name in ("env", "venv", "_env") if name in attributes]
        if is_a(chain[-1], "TransformedEnv"):
            inner = [chain[-1].base_env]
        if not inner or not is_env(inner[0]):
            return chain
        chain.append(inner[0])


def members(env: Any) -> list[Any]:
    """The sub-envs of a vector env that keeps them in this process."""
    core = layers(env)[-1]
    return list(core.envs) if is_a(core, "SyncVectorEnv", "DummyVecEnv") else []


def all_layers(env: Any) -> Iterator[Any]:
    yield from layers(env)
    for member in members(env):
        yield from layers(member)


def cores(env: Any) -> set[int]:
    """The identities of the innermost envs. Two envs that share one are the same env."""
    return {id(layers(each)[-1]) for each in (env, *members(env))}


class RemoteMembers:
    """The sub-envs of a vector env that keeps them in other processes."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self.call = vector.call if is_a(vector, "AsyncVectorEnv") else vector.env_method

    @classmethod
    def of(cls, env: Any) -> "RemoteMembers | None":
        core = layers(env)[-1]
        return cls(core) if is_a(core, "AsyncVectorEnv", "SubprocVecEnv") else None

    def has(self, name: str) -> bool:
        # Asking for a missing attribute would kill the subprocess.
        return all(self.call("has_wrapper_attr", name))

    def get(self, name: str) -> list[Any]:
        return list(self._vector.get_attr(name))

    def set(self, name: str, values: list[Any]) -> None:
        if is_a(self._vector, "AsyncVectorEnv"):
            self._vector.set_attr(name, values)
        else:
            for row, value in enumerate(values):
                self.call("set_wrapper_attr", name, value, indices=row)

    def restorer(self, name: str, values: list[Any]) -> Callable[..., None]:
        """For `ExitStack.push`. After an error the subprocesses may be dead, and that error is the one to show."""

        def restore(error_type: type[BaseException] | None, *_: object) -> None:
            with suppress(*([Exception] if error_type else [])):
                self.set(name, values)

        return restore

    def wrapper_classes(self) -> list[type]:
        """From the outside in. A wrapper's `str` is the only account of them that crosses the pipe."""
        known = {cls.__name__: cls for cls in _subclasses(gym.Wrapper)}
        return [known[name] for name in re.findall(r"<(\w+)(?=<)", self.call("__str__")[0]) if name in known]


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def transforms(env: Any) -> list[type]:
    """The classes of the wrappers that change observations or actions, from the outside in."""
    found = [type(each) for each in reversed(torchrl_transforms.transforms_of(env)) if _changes_observations(each)]
    for chain in (layers(each) for each in (env, *members(env)[:1])):
        found += [type(outer) for outer, inner in pairwise(chain) if _transforms(outer, inner)]
    remote = RemoteMembers.of(env)
    return found + [cls for cls in (remote.wrapper_classes() if remote else []) if _is_transform(cls)]


def _changes_observations(transform: Any) -> bool:
    return is_a(transform, "ObservationTransform") or torchrl_transforms.normalizes_observations(transform)


def _is_transform(cls: type) -> bool:
    return bool(lineage(cls) & _TRANSFORMS or _TRANSFORM_NAMES.search(cls.__name__))


def _transforms(wrapper: Any, inner: Any) -> bool:
    if is_a(wrapper, "VecNormalize"):
        return bool(wrapper.norm_obs)
    if _is_transform(type(wrapper)):
        return True
    spaces = ("observation_space", "action_space")
    return isinstance(wrapper, gym.Wrapper) and any(getattr(wrapper, name) != getattr(inner, name) for name in spaces)


def declared_limit(env: Any) -> int | None:
    """The most steps that the env says an episode can take."""
    limits = []
    for layer in (*layers(env), *(layer for member in members(env)[:1] for layer in layers(member))):
        attributes = getattr(layer, "__dict__", {})
        limits += [attributes.get(name) for name in ("_max_episode_steps", "max_episode_steps")]
        limits.append(getattr(type(layer), "max_episode_length", None) and layer.max_episode_length)
        if is_a(layer, "EnvPoolMixin") and layer.config["max_episode_steps"] < _ENVPOOL_NO_LIMIT:
            limits.append(layer.config["max_episode_steps"])
    limits += [each.max_steps for each in torchrl_transforms.transforms_of(env) if is_a(each, "StepCounter")]
    remote = RemoteMembers.of(env)
    if remote and remote.has("_max_episode_steps"):
        limits.append(max(remote.get("_max_episode_steps")))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def env_name(env: Any) -> str:
    core = layers((members(env) or [env])[0])[-1]
    spec = None if is_a(core, "EnvBase") else getattr(core, "spec", None)  # A ParallelEnv would ask its workers.
    return str(getattr(spec, "id", None) or type(core).__name__)
