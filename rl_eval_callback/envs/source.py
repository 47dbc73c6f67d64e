"""Where envs come from: an id, a spec, a factory, an import path, or an env that the user has built."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from rl_eval_callback.envs.layers import close_env, cores, is_single_use
from rl_eval_callback.envs.target import Target, is_target
from rl_eval_callback.errors import EvalError, blamed_on, did_you_mean, quote
from rl_eval_callback.settings import DEFAULT_ROWS, MAX_EPISODES, Settings
from rl_eval_callback.support.foreign import Env, is_env, parameters_of
from rl_eval_callback.support.generators import seed_generators
from rl_eval_callback.support.lazy_torch import has_torch
from rl_eval_callback.support.libraries import integrations

_OFFERED = ("num_envs", "seed", "render_mode")
_BESIDE_TRAINING = (
    ". If the simulator allows only one instance in a process, training holds that one: pass `num_envs=1` and "
    "`num_workers=1` or more."
)


@dataclass(frozen=True)
class EnvSource:
    """Builds and closes one task's envs. Exactly one of `spec`, `factory` and `given` is set."""

    settings: Settings
    spec: registration.EnvSpec | None = None
    factory: Callable[..., Any] | None = None
    given: Env = None
    off_limits: frozenset[int] = frozenset()
    """The `cores` of the training envs in this process."""
    overrides_seed: bool = False
    """Whether the factory is given our seed although it has a default."""
    may_split: bool = True
    must_split: bool = False
    """Whether a vector env's sub-envs may, or must, be played one by one."""
    split: bool = False
    configure: Callable[[], bool] = bool
    """In a worker, applies run-time settings to the modules that a build has imported. Gives True if any changed."""

    @classmethod
    def of(cls, env: Any, settings: Settings) -> "EnvSource":
        if is_target(env):
            return cls(settings, factory=Target(env, films=bool(settings.num_videos)))
        if isinstance(env, str):
            env = _look_up(env.strip())
        if isinstance(env, registration.EnvSpec):
            return cls(settings, spec=portable(env))
        if not callable(env) or is_env(env):
            _refuse_unconverted(env)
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
        """Whether we choose this argument of the factory. What the user has bound stays, and so does a default seed."""
        parameter = self._unbound.get(name)
        return parameter is not None and (name != "seed" or self.overrides_seed or parameter.default is parameter.empty)

    def leaves_seed_alone(self, env_follows_its_reset_seed: bool) -> bool:
        """Whether the factory's default seed is in use, and may be one that builds another env each time."""
        parameter = self._unbound.get("seed")
        if parameter is None or self.takes("seed"):
            return False
        return parameter.default is None or not env_follows_its_reset_seed

    def default_rows(self, observation_size: int = 0, in_rounds: bool = True) -> int:
        """The batch's size: `num_envs`, or else a default.

        The default is smaller for images, which are costly to hold. It is also smaller for a policy that samples in
        rounds, since that pays for idle rows, and workers cannot share a round.
        """
        reasons_for_fewer = (observation_size >= 4096) + (in_rounds and not self.settings.deterministic)
        most = (DEFAULT_ROWS, 16, 4)[reasons_for_fewer]
        return self.settings.num_envs or min(self.settings.num_episodes, most)

    def build(self, seed: int) -> Env:
        had_torch, env = has_torch(), self._build(seed)
        # It has imported something that we could not configure or seed beforehand.
        is_stale = self.configure() | (had_torch != has_torch())
        if is_stale and not is_single_use(env):
            self.close(env)
            return self._build(seed)
        return env

    def _build(self, seed: int) -> Env:
        env = self.given
        if self.owned:
            # A constructor that draws from a global generator then builds the same env everywhere.
            seed_generators(seed if self.takes("seed") else self.settings.seed)
            try:
                env = self._make(self.spec) if self.spec else self._call_factory(seed)
            except EvalError:
                raise
            except Exception as error:
                advice = _BESIDE_TRAINING if self.off_limits else ""
                raise EvalError(f"Building the evaluation env raised {quote(error)}{advice}") from error
            _refuse_unconverted(env)
        if not is_env(env):
            raise EvalError(f"The env factory returned {env!r}. It must return a single env or a vector env.")
        return env

    def reset_arguments(self, seed: int) -> dict[str, Any]:
        """The keywords of a reset with this seed. The seed tells the episode, and so its `reset_options`."""
        options: Any = self.settings.reset_options
        if options is None:
            return {}
        index = (seed - self.settings.seed) % MAX_EPISODES % self.settings.num_episodes
        if isinstance(options, list):
            options = options[index % len(options)]
        elif callable(options):
            with blamed_on(f"`reset_options({index})`"):
                options = options(index)
            if not isinstance(options, Mapping | None):
                raise EvalError(f"`reset_options({index})` must give a dict, not {options!r}.")
        return {"options": copy.deepcopy(options)}  # Some envs pop from it.

    def is_trainings(self, env: Env) -> bool:
        return bool(cores(env) & self.off_limits)

    def close(self, env: Env) -> None:
        """Close an env if we built it."""
        if self.owned and hasattr(env, "close") and not self.is_trainings(env):
            close_env(env)

    @cached_property
    def _unbound(self) -> dict[str, inspect.Parameter]:
        bound = {**getattr(self.factory, "keywords", {}), **self.settings.env_kwargs}
        return {name: parameter for name, parameter in parameters_of(self.factory).items() if name not in bound}

    def _make(self, spec: registration.EnvSpec) -> Env:
        keywords: dict[str, Any] = {"render_mode": "rgb_array"} if self.settings.num_videos else {}
        keywords |= self.settings.env_kwargs
        if spec.entry_point is None:
            keywords.setdefault("num_envs", self.default_rows())
            return gym.make_vec(spec, **keywords)
        return gym.make(spec, **({"disable_env_checker": True} | keywords))

    def _call_factory(self, seed: int) -> Env:
        assert self.factory is not None
        values = (self.default_rows(), seed, "rgb_array" if self.settings.num_videos else None)
        offered = {name: value for name, value in zip(_OFFERED, values, strict=True) if self.takes(name)}
        env = self.factory(**offered, **self.settings.env_kwargs)
        # CleanRL's `make_env` returns a function that builds the env.
        return env() if inspect.isfunction(env) or isinstance(env, partial) else env


def portable(spec: registration.EnvSpec) -> registration.EnvSpec:
    """A spec that also works in a worker, where `__main__` is not the user's script."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=registration.load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def _refuse_unconverted(env: object) -> None:
    for integration in integrations():
        integration.refuse_env(env)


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
