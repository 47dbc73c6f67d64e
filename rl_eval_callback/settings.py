"""Evaluation settings, read from values as people type them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any, Self

from rl_eval_callback.errors import CHECKS, EvalError, did_you_mean

Parser = Callable[[str, Any], Any]

REDUCTIONS = ("last", "sum", "mean", "max")
FALLBACK_STEP_CAP = 30_000  # Above Atari's undeclared limit of 27,000.
MAX_EPISODES = 10_000_000

OTHER_LIBRARIES_NAMES = {
    "env_id": "env",
    "eval_env": "env",
    "episodes": "num_episodes",
    "n_episodes": "num_episodes",
    "n_eval_episodes": "num_episodes",
    "num_eval_episodes": "num_episodes",
    "eval_episodes": "num_episodes",
    "num_trajectories": "num_episodes",
    "n_envs": "num_envs",
    "num_eval_envs": "num_envs",
    "max_steps": "max_episode_steps",
    "eval_freq": "every_n_steps",
    "eval_frequency": "every_n_steps",
    "eval_frequency_steps": "every_n_steps",
    "eval_interval": "every_n_steps",
    "eval_every": "every_n_steps",
    "evaluation_interval": "every_n_steps",
    "every_n_train_steps": "every_n_steps",
    "observation_transform": "normalizer",
    "n_jobs": "num_workers",
}


def is_unset(value: Any) -> bool:
    """None, also as YAML leaves it when it is typed the Python way."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Accept 10000, 10000.0, "1e4", "10_000" and NumPy or torch scalars."""
    try:
        number = Decimal(str(value.item() if hasattr(value, "item") else value).strip())
        whole = number == number.to_integral_value()
    except (InvalidOperation, ValueError, RuntimeError):
        whole = False
    if not whole:
        raise EvalError(f"`{name}` must be a whole number such as 10000, 10_000 or 1e4, not {value!r}.")
    if not low <= number <= high:
        raise EvalError(f"`{name}` must be between {low:,} and {high:,}, not {value!r}.")
    return int(number)


def flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise EvalError(f"`{name}` must be true or false, not {value!r}.")
    return word in ("true", "yes", "on", "1")


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise EvalError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
    return word


def plain(value: Any) -> Any:
    """OmegaConf containers as dicts and lists, with their interpolations resolved."""
    if isinstance(value, Mapping) and (type(value) is dict or type(value).__module__.startswith("omegaconf")):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and type(value).__module__.startswith("omegaconf"):
        return [plain(item) for item in value]
    return value


def _keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise EvalError(f"`{name}` must be a mapping of keyword arguments, not {value!r}.")
    return {key: plain(item) for key, item in value.items()}


def _info_keys(name: str, value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {str(key): choice(f"{name}[{key!r}]", how, REDUCTIONS) for key, how in value.items()}
    keys = value.split(",") if isinstance(value, str) else value
    if not isinstance(keys, Iterable) or not all(isinstance(key, str) for key in keys):
        raise EvalError(f'`{name}` must be a list of keys, or a mapping such as {{"cost": "sum"}}, not {value!r}.')
    return {key.strip(): "last" for key in keys}


def _check_names(name: str, value: Any) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise EvalError(f'`{name}` must be a list of names, such as ["reward"], not {value!r}.')
    return sorted({choice(name, each, CHECKS) for each in names})


def usable_cores() -> int:
    from loky import cpu_count  # Heeds affinity and container quotas.

    return int(cpu_count())


def _workers(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return usable_cores()
    return whole_number(name, value, 0, 1024)


PARSERS: dict[str, Parser] = {
    "env_kwargs": _keywords,
    "num_episodes": partial(whole_number, low=1, high=MAX_EPISODES),
    "num_envs": partial(whole_number, low=1, high=2**20),
    # NumPy's global generator, which many envs seed, takes 32 bits.
    "seed": partial(whole_number, low=0, high=2**32 - 1 - MAX_EPISODES),
    "max_episode_steps": partial(whole_number, low=1, high=10**9),
    "deterministic": flag,
    "batched": flag,
    "clip_actions": flag,
    "skip_checks": _check_names,
    "info_keys": _info_keys,
    "num_workers": _workers,
    "backend": partial(choice, choices=("local", "ray")),
    "worker_timeout": partial(whole_number, low=1, high=10**6),
    "num_videos": partial(whole_number, low=0, high=16),
}


def suggest_setting(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    known = list(known)
    if OTHER_LIBRARIES_NAMES.get(name) in known:
        return f" Here it is called {OTHER_LIBRARIES_NAMES[name]!r}."
    return did_you_mean(name, known, cutoff)


def parse(given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """The clean values of the settings that are set. An unknown name is refused."""
    for name in given:
        if name not in parsers:
            hint = suggest_setting(name, parsers) or f" The settings are {', '.join(parsers)}."
            raise EvalError(f"There is no setting {name!r}.{hint}")
    return {name: parsers[name](name, value) for name, value in given.items() if not is_unset(value)}


@dataclass(frozen=True)
class Settings:
    """Which episodes are played, by whom, and what is read from them."""

    env_kwargs: dict[str, Any] = field(default_factory=dict)
    num_episodes: int = 32
    num_envs: int | None = None
    seed: int = 1_000_000
    max_episode_steps: int | None = None
    deterministic: bool = True
    batched: bool = True
    clip_actions: bool | None = None
    skip_checks: list[str] = field(default_factory=list)
    info_keys: dict[str, str] = field(default_factory=dict)
    num_workers: int = 0
    backend: str = "local"
    worker_timeout: int = 300
    num_videos: int = 0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        return cls(**parse(given, PARSERS))

    @property
    def workers(self) -> int:
        """Ray has at least one, and none is started that would have no episode."""
        return min(max(self.num_workers, self.backend == "ray"), self.num_episodes)

    def step_cap(self, env_limit: int | None) -> int:
        # A declared limit can be out of date, so only the env itself ends an episode by it.
        return self.max_episode_steps or max(env_limit or 0, FALLBACK_STEP_CAP)

    def default_rows(self, observation_size: int = 0) -> int:
        """Small policies cost the same for any batch; image policies pay for every idle row."""
        return self.num_envs or min(self.num_episodes, 4 if observation_size >= 4096 else 32)
