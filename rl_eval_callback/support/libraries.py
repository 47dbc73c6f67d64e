"""What the core may ask about another library's objects. The answers are in `integrations/`, one file a library."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rl_eval_callback.errors import Checks
from rl_eval_callback.support.foreign import Env, Policy, package_of

if TYPE_CHECKING:
    from rl_eval_callback.envs.adapter import BatchAdapter
    from rl_eval_callback.envs.layers import SubprocessEnvs
    from rl_eval_callback.normalizers.protocol import EnvStatistics
    from rl_eval_callback.policies.convention import Convention


class Integration:
    """What we know of one library. Each default is the answer for a library that we know nothing of.

    An object is the library's if its class, or a base of it, comes from one of `packages`.
    """

    packages: tuple[str, ...] = ()

    statistics_wrappers: tuple[str, ...] = ()
    """The names of its wrappers that record an episode's return."""
    reward_reshapers: tuple[str, ...] = ()
    """The names of its wrappers that normalize or clip rewards for training."""
    life_loss_wrappers: tuple[str, ...] = ()
    input_wrappers: tuple[str, ...] = ()
    """The names of its wrappers that change observations or actions, whether or not their spaces show it."""
    normalizers: tuple[str, ...] = ()
    """The names of its wrappers that normalize observations by an `obs_rms`."""
    update_switch: str | None = None
    """The attribute that tells such a wrapper to update its `obs_rms`."""
    clip_attribute: str | None = None
    """The attribute that holds the bound to which that wrapper clips."""
    one_env_per_process = False
    simulates_rows_apart = False
    """Whether the rows of its batched envs are worlds of their own, whoever wrote the task."""
    has_endless_mode = False
    """Whether its envs can be set to a limit that no episode ever reaches."""

    def refuse_env(self, env: Env) -> None:
        """Raise `EvalError` for an env that has to be converted first. Asked of every library."""

    def adapter(self, env: Env) -> "type[BatchAdapter] | None":
        """The adapter that plays this env as one batch. The outermost layer's library is asked first."""
        return None

    def close(self, env: Env) -> None:
        env.close()

    def closing(self) -> AbstractContextManager[None]:
        """A context in which to close any env that has a layer of this library."""
        return nullcontext()

    def prepare(self, core: Env, stack: ExitStack, checks: Checks) -> None:
        """Make a batched env ready for an evaluation, under whichever library's wrapper. The stack undoes it."""

    def row_in_view(self, core: Env) -> int:
        """The row that is shown when `render` gives one image for the whole batch."""
        return 0

    def is_single(self, env: Env) -> bool:
        """Whether an env that has `num_envs` is nevertheless unbatched."""
        return False

    def inner_env(self, layer: Env) -> Env | None:
        """What this layer wraps, if that is not its `env`."""
        return None

    def sub_envs(self, core: Env) -> list[Env]:
        """The single envs that a vector env keeps in this process."""
        return []

    def remote_envs(self, core: Env) -> "SubprocessEnvs | None":
        """The single envs that a vector env keeps in other processes."""
        return None

    def step_limits(self, layer: Env) -> list[int]:
        return []

    def transforms(self, layer: Env) -> list[tuple[str, bool]]:
        """This layer's observation transforms, from the outside in: each one's name, and whether it normalizes."""
        return []

    def normalizes(self, wrapper: Env) -> bool:
        """Whether a wrapper that can normalize observations is set to."""
        return True

    def needs_naming(self, transform: str) -> bool:
        """Whether each new env draws statistics of its own for this transform, so that training's must be named."""
        return False

    def heard(self, env: Env) -> Any:
        """A translator for the `result` and `action` of a training env without Gymnasium's API, or None."""
        return None

    def normalizer(self, holder: object) -> "EnvStatistics | None":
        """A frozen copy of the statistics in what `normalizer` names."""
        return None

    def stored_normalizer(self, state: Mapping[str, Any]) -> "EnvStatistics | None":
        """The normalizer that wrote this state. Asked of every library."""
        return None

    def learns_statistics(self, env: Env) -> bool:
        """Whether the env would normalize with statistics of its own."""
        return False

    def acting_part(self, policy: Policy) -> Policy:
        """The part of a model that is needed to act."""
        return policy

    def training_env(self, policy: Policy) -> Env | None:
        return None

    def conventions(self, policy: Policy, deterministic: bool) -> "list[Convention]":
        """The ways to call this policy, in the order to try them. Asked of every library."""
        return []

    def actor_group(self, keys: list[str]) -> str | None:
        """The entry of a dict observation that a policy of one tensor takes. Asked of every library."""
        return None


Loader = Callable[[bool], Iterable[Integration]]
"""A function that gives integrations. It is told whether torch has been imported, since it must not import it."""
_loaders: list[Loader] = []


def register(load: Loader) -> None:
    """Add a source of integrations. Do so before the first lookup, which is when the loaders are called."""
    _loaders.append(load)


def integrations() -> tuple[Integration, ...]:
    return _integrations("torch" in sys.modules)


@lru_cache(maxsize=2)
def _integrations(with_torch: bool) -> tuple[Integration, ...]:
    return tuple(integration for load in _loaders for integration in load(with_torch))


@lru_cache(maxsize=1024)
def integration_of_class(cls: type) -> Integration:
    packages = set(map(package_of, cls.__mro__))
    return next((each for each in integrations() if packages.intersection(each.packages)), Integration())


def integration_of(value: object) -> Integration:
    cls: type = type(value)
    return integration_of_class(cls)


def has_single_use_simulator() -> bool:
    """Whether this process has imported a simulator that allows only one env in a process."""
    return any(each.one_env_per_process and not sys.modules.keys().isdisjoint(each.packages) for each in integrations())


def is_listed(cls: type, names: tuple[str, ...]) -> bool:
    """Whether the class is, or derives from, its library's own class of one of these names."""
    packages = integration_of_class(cls).packages
    return any(base.__name__ in names and package_of(base) in packages for base in cls.__mro__)
