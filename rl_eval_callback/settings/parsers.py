"""Read values as people type them, in Python, YAML or a shell."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from difflib import SequenceMatcher
from typing import Any

from rl_eval_callback.errors import CHECKS, EvalError, did_you_mean

Parser = Callable[[str, Any], Any]
"""A function of a setting's name and value, which gives the clean value or raises `EvalError`."""

REDUCTIONS = ("last", "sum", "mean", "max")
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
    "terminate_on_success": "stop_on_success",
    "return_episode_data": "trajectories",
}


def is_unset(value: Any) -> bool:
    """Whether the value is None or empty. YAML reads a `None` that is typed the Python way as text."""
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


def probability(name: str, value: Any) -> float:
    """Accept 0.05, "5e-2" and NumPy or torch scalars."""
    try:
        number = float(str(value.item() if hasattr(value, "item") else value))
    except (ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number <= 1:
        raise EvalError(f"`{name}` must be a number from 0 to 1, such as 0.05 for 5%, not {value!r}.")
    return number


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
    """The value with OmegaConf containers as dicts and lists, and their interpolations resolved."""
    if isinstance(value, Mapping) and (type(value) is dict or type(value).__module__.startswith("omegaconf")):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and type(value).__module__.startswith("omegaconf"):
        return [plain(item) for item in value]
    return value


def suggest_setting(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    known = list(known)
    if OTHER_LIBRARIES_NAMES.get(name) in known:
        return f" Here it is called {OTHER_LIBRARIES_NAMES[name]!r}."
    return did_you_mean(name, (each for each in known if _may_be_spelt(each, name)), cutoff)


def _may_be_spelt(setting: str, name: str) -> bool:
    """Whether `name` may be a typo. The words that differ must be alike, unlike "latency" and "action"."""
    words = setting.split("_"), name.split("_")
    shared = set(words[0]) & set(words[1])
    ours, theirs = ("".join(word for word in each if word not in shared) for each in words)
    return not ours or not theirs or SequenceMatcher(None, ours, theirs).ratio() >= 0.5


def parse(given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """The clean values of the settings that are set. An unknown name is refused."""
    for name in given:
        if name not in parsers:
            hint = suggest_setting(name, parsers) or f" The settings are {', '.join(parsers)}."
            raise EvalError(f"There is no setting {name!r}.{hint}")
    return {name: parsers[name](name, value) for name, value in given.items() if not is_unset(value)}


def selector(name: str, value: Any) -> Any:
    if isinstance(value, bool | int | float):
        raise EvalError(f"`{name}` must be a name, a function or an object, not {value!r}.")
    return value.strip().removeprefix("self.") if isinstance(value, str) else value


def keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise EvalError(f"`{name}` must be a mapping of keyword arguments, not {value!r}.")
    return {key: plain(item) for key, item in value.items()}


def info_keys(name: str, value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {str(key): choice(f"{name}[{key!r}]", how, REDUCTIONS) for key, how in value.items()}
    keys = value.split(",") if isinstance(value, str) else value
    if not isinstance(keys, Iterable) or not all(isinstance(key, str) for key in keys):
        raise EvalError(f'`{name}` must be a list of keys, or a mapping such as {{"cost": "sum"}}, not {value!r}.')
    return {key.strip(): "last" for key in keys}


def check_names(name: str, value: Any) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise EvalError(f'`{name}` must be a list of names, such as ["reward"], not {value!r}.')
    return sorted({choice(name, each, CHECKS) for each in names})


def is_function(value: object) -> bool:
    """Whether the value is a function or the import path of one. The path is not followed here."""
    return callable(value) or (isinstance(value, str) and ":" in value)


def reset_options(name: str, value: Any) -> Any:
    if is_function(value):
        return value
    if isinstance(value, Mapping):
        return keywords(name, value)
    if not isinstance(value, Sequence) or isinstance(value, str) or not value:
        raise EvalError(
            f"`{name}` must be a dict, a list of dicts or a function of the episode's index, not {value!r}."
        )
    return [{} if is_unset(item) else keywords(f"{name}[{index}]", item) for index, item in enumerate(value)]


def episode_metrics(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(callable(each) or isinstance(each, str) for each in value.values()):
        raise EvalError(
            f"`{name}` must map names to functions of an episode, as in "
            f'`{{"max_step_reward": lambda episode: episode["reward"].max()}}`, not {value!r}.'
        )
    return {str(key): each.strip() if isinstance(each, str) else each for key, each in value.items()}


def success(name: str, value: Any) -> Any:
    if not callable(value) and not isinstance(value, str):
        raise EvalError(f"`{name}` must be a key of `info` or a function of an episode, not {value!r}.")
    return value if callable(value) else value.strip()


def tasks(name: str, value: Any, overrides: Mapping[str, Parser]) -> dict[str, dict[str, Any]]:
    value = plain(value)
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        value = {each: each for each in value}
    if not isinstance(value, Mapping):
        raise EvalError(
            f'`{name}` must map names to envs, or to overrides such as {{"env_kwargs": ...}}, not {value!r}.'
        )
    known = {"env": lambda _, env: env, **overrides}
    parsed: dict[str, dict[str, Any]] = {}
    for key, task in value.items():
        if (label := str(key).strip(" /")) in ("", "metrics", *parsed):
            raise EvalError(f"`{name}` cannot have a task called {key!r}, since its metrics would clash. Rename it.")
        try:
            is_table = isinstance(task, Mapping) and "_target_" not in task
            parsed[label] = parse(task if is_table else {"env": task}, known)
        except EvalError as error:
            raise EvalError(f"In `{name}[{key!r}]`: {error}") from None
    return parsed


def usable_cores() -> int:
    from loky import cpu_count  # Heeds affinity and container quotas.

    return int(cpu_count())


def workers(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return usable_cores()
    return whole_number(name, value, 0, 1024)
