"""Normalizers that live in envs. Those that are modules or functions are run with the policy; see `policies`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, is_env
from rl_eval_callback.normalizers import moments, torchrl
from rl_eval_callback.normalizers.protocol import EnvStatistics


class Kind(NamedTuple):
    cls: type[EnvStatistics]
    of: Callable[[Any], EnvStatistics | None]
    """Copy the statistics out of what the user named; None if that is not of this kind."""
    from_state: Callable[[Mapping[str, Any]], EnvStatistics]
    learns_its_own: Callable[[Any], bool]
    """Whether an evaluation env would normalize with statistics of its own."""


KINDS = {
    "moments": Kind(
        moments.FrozenNormalizer,
        moments.FrozenNormalizer.of,
        moments.FrozenNormalizer.from_state,
        moments.learns_its_own,
    ),
    "torchrl": Kind(
        torchrl.FrozenTransforms,
        torchrl.FrozenTransforms.of,
        torchrl.FrozenTransforms.from_state,
        torchrl.learns_its_own,
    ),
}


def take_statistics(normalizer: Any) -> EnvStatistics | None:
    """A frozen copy of the statistics; None for a normalizer that has to be called where it is."""
    if normalizer is None:
        return None
    for kind in KINDS.values():
        if isinstance(normalizer, kind.cls):
            return normalizer
        if (statistics := kind.of(normalizer)) is not None:
            return statistics
    if is_env(normalizer) and not is_a(normalizer, "VecNormalize"):
        raise EvalError(
            f"`normalizer` names an env ({type(normalizer).__name__}) that has no observation normalizer among its "
            "wrappers. Name the module or function that normalizes, or leave `normalizer` out."
        )
    return None


def learns_its_own(env: Any) -> bool:
    return any(kind.learns_its_own(env) for kind in KINDS.values())
