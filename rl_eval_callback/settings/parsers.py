"""Read values as people type them, in Python, YAML or a shell."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from rl_eval_callback.errors import EvalError, did_you_mean

Parser = Callable[[str, Any], Any]
"""Given a setting's name and its value, gives the clean value or raises `EvalError`."""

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
    "obs_horizon": "n_obs_steps",
    "action_horizon": "n_action_steps",
    "options": "reset_options",
    "metrics_fn": "episode_metrics",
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
