"""Look through an env's wrappers, at vector level and inside each sub-env."""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rl_eval_callback.support.foreign import Env, is_env, package_of
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.libraries import integration_of, integrations


def layers(env: Env) -> list[Env]:
    """The wrappers from the outside in, ending with the env they wrap."""
    chain = [env]
    while True:
        # Through `vars`, since wrappers forward attributes that they do not have.
        attributes = getattr(chain[-1], "__dict__", {})
        inner = integration_of(chain[-1]).inner_env(chain[-1])
        if inner is None:
            inner = attributes.get("env", attributes.get("_env"))
        if not is_env(inner):
            return chain
        chain.append(inner)


def core_of(env: Env) -> Env:
    return layers(env)[-1]


def sub_envs(env: Env) -> list[Env]:
    """The single envs that a vector env keeps in this process."""
    core = core_of(env)
    return list(core.envs) if isinstance(core, gym.vector.SyncVectorEnv) else integration_of(core).sub_envs(core)


def all_layers(env: Env, rows: int | None = None) -> list[Env]:
    """The env's own layers, then those of its first `rows` sub-envs."""
    return [layer for each in (env, *sub_envs(env)[:rows]) for layer in layers(each)]


def cores(env: Env) -> set[int]:
    """The identities of the innermost envs. Two envs that share one are the same env."""
    return {id(core_of(each)) for each in (env, *sub_envs(env))}


def close_env(env: Env) -> None:
    with ExitStack() as stack:
        for layer in all_layers(env, rows=1):
            stack.enter_context(integration_of(layer).closing())
        integration_of(env).close(env)


def is_single_use(env: Env) -> bool:
    """Whether its simulator allows one env in a process, and may hang when the next is built."""
    return any(integration_of(layer).one_env_per_process for layer in layers(env))


def batch_size(env: Env) -> int | None:
    """The number of rows of a batched env, or None for a single env."""
    if integration_of(env).is_single(env):
        return None
    sizes = (getattr(layer, "num_envs", None) for layer in layers(env))
    return next((int(size) for size in sizes if size is not None), None)


class SubprocessEnvs:
    """The sub-envs of Gymnasium's `AsyncVectorEnv`, which live in other processes."""

    def __init__(self, vector: Env) -> None:
        self.vector = vector

    def call(self, name: str, *arguments: object) -> list[Any]:
        return list(self.vector.call(name, *arguments))

    def has(self, name: str) -> bool:
        # Asking for a missing attribute would kill the subprocess.
        return all(self.call("has_wrapper_attr", name))

    def get(self, name: str) -> list[Any]:
        return list(self.vector.get_attr(name))

    def set(self, name: str, values: list[Any]) -> None:
        self.vector.set_attr(name, values)

    def patch(self, name: str, value: object, stack: ExitStack) -> None:
        """Set an attribute of every sub-env until the stack closes."""
        before = self.get(name)

        def restore(error_type: type[BaseException] | None, *_: object) -> None:
            # After an error the subprocesses may be dead, and that error is the one to show.
            with suppress(*([Exception] if error_type else [])):
                self.set(name, before)

        stack.push(restore)
        self.set(name, [value] * len(before))

    def specs(self) -> list[EnvSpec | None]:
        self.call("__eq__", _SpecsWithLambdas())
        return self.get("spec")

    def wrapper_classes(self) -> list[type]:
        """The classes of a sub-env's wrappers, from the outside in.

        They are read from its `str`, the only account of them that crosses the pipe. Where two classes have the same
        name, a throwaway env is built to tell which is meant.
        """
        names = re.findall(r"<(\w+)(?=<)", self.call("__str__")[0])
        # A library's class goes last, so that it wins where nothing tells the namesakes apart.
        classes = sorted({cls for cls in _subclasses(gym.Wrapper) if cls.__name__ in names}, key=_is_a_librarys)
        known = {cls.__name__: cls for cls in classes}
        if any(cls is not known[cls.__name__] and _is_a_librarys(known[cls.__name__]) for cls in classes):
            with suppress(Exception), kept_generators(), closing(self.vector.env_fns[0]()) as env:
                return [type(layer) for layer in layers(env)[:-1]]
        return [known[name] for name in names if name in known]


class _SpecsWithLambdas:
    """Unpickling this teaches a subprocess to send a spec that holds lambdas. Otherwise that would kill it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkingPickler.register, (EnvSpec, _reduce_spec)


def _reduce_spec(spec: EnvSpec) -> tuple[Any, ...]:
    fields = {**vars(spec), "kwargs": _picklable(spec.kwargs)}
    return EnvSpec, (spec.id,), _picklable(fields)


def _picklable(table: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in table.items():
        with suppress(Exception):
            pickle.dumps(value)
            kept[name] = value
    return kept


def remote_envs(env: Env) -> SubprocessEnvs | None:
    core = core_of(env)
    return (
        SubprocessEnvs(core) if isinstance(core, gym.vector.AsyncVectorEnv) else integration_of(core).remote_envs(core)
    )


def _is_a_librarys(cls: type) -> bool:
    return any(package_of(cls) in each.packages for each in integrations())


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: Callable[[], list[type]] = cls.__subclasses__
    for subclass in subclasses():
        yield subclass
        yield from _subclasses(subclass)


def declared_limit(env: Env) -> int | None:
    """The most steps that the env says an episode can take."""
    limits = []
    for layer in all_layers(env, rows=1):
        attributes = getattr(layer, "__dict__", {})
        limits += [attributes.get(name) for name in ("_max_episode_steps", "max_episode_steps")]
        limits.append(getattr(type(layer), "max_episode_length", None) and layer.max_episode_length)
        limits += integration_of(layer).step_limits(layer)
    remote = remote_envs(env)
    if remote and remote.has("_max_episode_steps"):
        limits.append(max(remote.get("_max_episode_steps")))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def spec_of(core: Env) -> EnvSpec | None:
    # Through `vars`, since some vector envs would pass the question on to their workers.
    spec = vars(core).get("spec")
    return spec if isinstance(spec, EnvSpec) else None


def env_name(env: Env) -> str:
    core = all_layers(env, rows=1)[-1]
    return spec.id if (spec := spec_of(core)) else type(core).__name__
