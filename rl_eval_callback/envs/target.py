"""A Hydra config with a `_target_`, as an env factory."""

import inspect
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeGuard

import gymnasium as gym

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.settings.parsers import plain
from rl_eval_callback.support.foreign import Env, signature_of


def is_target(env: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(env, Mapping) and "_target_" in env


class Target:
    """Calls a Hydra config. It looks like a `functools.partial`, but each call builds the nested targets anew."""

    def __init__(self, config: Mapping[str, Any], films: bool) -> None:
        if find_spec("hydra") is None:
            raise EvalError("An `env` with a `_target_` needs Hydra. Install `hydra-core`.")
        self.keywords: dict[str, Any] = plain(dict(config))
        # `gymnasium.make` takes a `render_mode` without naming it in its signature.
        if self._function() in (gym.make, gym.make_vec) and films:
            self.keywords["render_mode"] = "rgb_array"

    def __call__(self, **keywords: Any) -> Env:
        from hydra.utils import instantiate

        return instantiate(self.keywords, _partial_=True)(**keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(partial(self._function(), *self.keywords.get("_args_", ())))

    def _function(self) -> Any:
        from hydra.utils import instantiate

        target = self.keywords["_target_"]
        try:
            return instantiate({"_target_": target, "_partial_": True}).func
        except Exception as error:
            cause = quote(error.__cause__ or error)
            raise EvalError(f"The env's `_target_` {target!r} cannot be imported: {cause}") from error
