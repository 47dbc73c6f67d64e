"""Where envs come from: an id, a spec, a factory, an import path, or the user's own hands."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from rl_eval_callback.envs.layers import cores
from rl_eval_callback.errors import EvalError, blamed_on, did_you_mean, quote
from rl_eval_callback.foreign import is_a, is_env
from rl_eval_callback.isolation.generators import seed_generators
from rl_eval_callback.settings import Settings

_OFFERED = ("num_envs", "seed", "render_mode")


@dataclass(frozen=True)
class EnvSource:
    """Exactly one of `spec`, `factory` and `given` is set."""

    settings: Settings
    spec: registration.EnvSpec | None = None
    factory: Callable[..., Any] | None = None
    given: Any = None
    off_limits: frozenset[int] = frozenset()
    """The `cores` of the training envs in this process."""

    @classmethod
    def of(cls, env: Any, settings: Settings) -> "EnvSource":
        if isinstance(env, str):
            env = _look_up(env.strip())
        if isinstance(env, registration.EnvSpec):
            return cls(settings, spec=portable(env))
        if is_env(env):
            if settings.env_kwargs:
                raise EvalError("`env_kwargs` cannot change an env that is already built. Pass an id or a factory.")
            return cls(settings, given=env)
        if callable(env):
            return cls(settings, factory=env)
        raise EvalError(
            f"`env` must be a Gymnasium id or spec, a function that builds an env, its import path, or an env; "
            f"not {env!r}."
        )

    @property
    def owned(self) -> bool:
        return self.given is None

    def takes(self, name: str) -> bool:
        """Whether we choose this argument of the factory. What the user has bound stays."""
        bound = {**getattr(self.factory, "keywords", {}), **self.settings.env_kwargs}
        return name in _parameters(self.factory) and name not in bound

    def build(self, seed: int) -> Any:
        env = self.given
        if self.owned:
            # A constructor that draws from a global generator then builds the same env everywhere.
            seed_generators(seed if self.takes("seed") else self.settings.seed)
            with blamed_on("Building the evaluation env"):
                env = self._make(self.spec) if self.spec else self._call_factory(seed)
        if not is_env(env):
            raise EvalError(f"The env factory returned {env!r}. It must return a single env or a vector env.")
        if cores(env) & self.off_limits:
            raise EvalError(
                "The evaluation env is the training env, so evaluating would reset training's episodes. Pass an id "
                "or a function that builds a new env. (An env that the module keeps only for evaluation needs "
                "'eval', 'val' or 'test' in its attribute name.)"
            )
        return env

    def release(self, env: Any) -> None:
        """Close an env if we built it."""
        never_started = is_a(env, "EnvBase") and env.is_closed  # TorchRL would raise.
        if self.owned and hasattr(env, "close") and not never_started:
            env.close()

    def _make(self, spec: registration.EnvSpec) -> Any:
        keywords: dict[str, Any] = {"render_mode": "rgb_array"} if self.settings.num_videos else {}
        keywords |= self.settings.env_kwargs
        if spec.entry_point is None:
            keywords.setdefault("num_envs", self.settings.default_rows())
            return gym.make_vec(spec, **keywords)
        return gym.make(spec, **({"disable_env_checker": True} | keywords))

    def _call_factory(self, seed: int) -> Any:
        assert self.factory is not None
        values = (self.settings.default_rows(), seed, "rgb_array" if self.settings.num_videos else None)
        offered = {name: value for name, value in zip(_OFFERED, values, strict=True) if self.takes(name)}
        env = self.factory(**offered, **self.settings.env_kwargs)
        # CleanRL's `make_env` returns a function that builds the env.
        return env() if inspect.isfunction(env) or isinstance(env, partial) else env


def portable(spec: registration.EnvSpec) -> registration.EnvSpec:
    """A spec that also works in a worker, where `__main__` is not the user's script."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=registration.load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def _parameters(factory: Callable[..., Any] | None) -> list[str]:
    try:
        return list(inspect.signature(factory).parameters) if factory else []
    except ValueError:  # Written in C.
        return []


def _look_up(name: str) -> Any:
    is_path = ("." in name or ":" in name) and name.replace(".", "").replace(":", "").isidentifier()
    try:
        if is_path and name not in gym.registry:
            return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        if ":" not in name or isinstance(error, ImportError):
            raise EvalError(f"The env factory {name!r} cannot be imported: {quote(error)}") from error
    try:
        return registration._find_spec(name)  # As `gymnasium.make` does: unversioned and `module:` ids too.
    except (gym.error.Error, ImportError) as error:
        hint = did_you_mean(name, gym.registry, cutoff=0.75) or (
            " `env` takes an id or a factory, not an attribute of the module."
            " If a package registers this id, import that package first or put it in front, as in 'ale_py:ALE/Pong-v5'."
        )
        raise EvalError(f"Gymnasium cannot make the env {name!r}.{hint} ({quote(error)})") from error
