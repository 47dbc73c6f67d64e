"""Normalizers: statistics copied out of a training env, or the user's own module, object or function."""

from collections.abc import Mapping
from typing import Any

from rl_eval_callback.envs.layers import layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.normalizers import moments
from rl_eval_callback.normalizers.protocol import EnvStatistics, Normalizer
from rl_eval_callback.support.foreign import Env, is_env
from rl_eval_callback.support.libraries import integration_of, integrations


def normalizer_of(named: object) -> Normalizer | None:
    """Make a `Normalizer` from what the `normalizer` setting names."""
    from rl_eval_callback.normalizers.called import CalledNormalizer  # It imports torch.

    if named is None or isinstance(named, Normalizer):
        return named
    statistics = take_statistics(named)
    return statistics if statistics is not None or is_env(named) else CalledNormalizer(named)


def take_statistics(named: object) -> EnvStatistics | None:
    """A frozen copy of the statistics, or None for a normalizer that has to be called."""
    if named is None or isinstance(named, EnvStatistics):
        return named
    statistics = moments.FrozenNormalizer.of(named) or integration_of(named).normalizer(named)
    switched_off = is_env(named) and not all(integration_of(layer).normalizes(layer) for layer in layers(named))
    if statistics is None and is_env(named) and not switched_off:
        raise EvalError(
            f"`normalizer` names an env ({type(named).__name__}) that has no observation normalizer among its "
            "wrappers. Name the module or function that normalizes, or leave `normalizer` out."
        )
    return statistics


def stored_statistics(state: Mapping[str, Any]) -> EnvStatistics | None:
    """Rebuild the statistics from a checkpoint's state. Gives None for the state of a `CalledNormalizer`."""
    if state["kind"] == "moments":
        return moments.FrozenNormalizer.from_state(state)
    return next(filter(None, (each.stored_normalizer(state) for each in integrations())), None)


def learns_its_own(env: Env) -> bool:
    return moments.learns_its_own(env) or integration_of(env).learns_statistics(env)
