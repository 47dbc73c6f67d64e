"""Evaluation settings: which episodes are played, by whom, and what is read from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from rl_eval_callback.errors import CHECKS, EvalError
from rl_eval_callback.settings.parsers import Parser, choice, flag, is_unset, parse, plain, whole_number

REDUCTIONS = ("last", "sum", "mean", "max")
DEFAULT_ROWS = 32
FALLBACK_STEP_CAP = 30_000  # Above Atari's undeclared limit of 27,000.
MAX_EPISODES = 10_000_000
MAX_SEED = 2**32 - 1 - MAX_EPISODES  # NumPy's global generator, which many envs seed, takes 32 bits.

Options = dict[str, Any]
ResetOptions = Options | Sequence[Options] | Callable[[int], Options] | str
EpisodeFunction = Callable[[Any], Any]
"""Takes one episode as a TensorDict."""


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


def _is_function(value: object) -> bool:
    """Or its import path, which is followed only when an evaluation is set up."""
    return callable(value) or (isinstance(value, str) and ":" in value)


def _reset_options(name: str, value: Any) -> Any:
    if _is_function(value):
        return value
    if isinstance(value, Mapping):
        return _keywords(name, value)
    if not isinstance(value, Sequence) or isinstance(value, str) or not value:
        raise EvalError(
            f"`{name}` must be a dict, a list of dicts or a function of the episode's index, not {value!r}."
        )
    return [{} if is_unset(item) else _keywords(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _episode_metrics(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(callable(each) or isinstance(each, str) for each in value.values()):
        raise EvalError(
            f"`{name}` must map names to functions of an episode, as in "
            f'`{{"max_step_reward": lambda episode: episode["reward"].max()}}`, not {value!r}.'
        )
    return {str(key): each.strip() if isinstance(each, str) else each for key, each in value.items()}


def _success(name: str, value: Any) -> Any:
    if not callable(value) and not isinstance(value, str):
        raise EvalError(f"`{name}` must be a key of `info` or a function of an episode, not {value!r}.")
    return value if callable(value) else value.strip()


def _tasks(name: str, value: Any) -> dict[str, dict[str, Any]]:
    value = plain(value)
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        value = {each: each for each in value}
    if not isinstance(value, Mapping):
        raise EvalError(
            f'`{name}` must map names to envs, or to overrides such as {{"env_kwargs": ...}}, not {value!r}.'
        )
    known = {"env": lambda _, env: env} | {each: PARSERS[each] for each in _OF_A_TASK}
    tasks: dict[str, dict[str, Any]] = {}
    for key, task in value.items():
        if (label := str(key).strip(" /")) in ("", "metrics", *tasks):
            raise EvalError(f"`{name}` cannot have a task called {key!r}, since its metrics would clash. Rename it.")
        try:
            is_table = isinstance(task, Mapping) and "_target_" not in task
            tasks[label] = parse(task if is_table else {"env": task}, known)
        except EvalError as error:
            raise EvalError(f"In `{name}[{key!r}]`: {error}") from None
    return tasks


_OF_A_TASK = ("env_kwargs", "reset_options", "num_episodes", "max_episode_steps")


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
    "seed": partial(whole_number, low=0, high=MAX_SEED),
    "max_episode_steps": partial(whole_number, low=1, high=10**9),
    "deterministic": flag,
    "batched": flag,
    "clip_actions": flag,
    "n_obs_steps": partial(whole_number, low=1, high=10**4),
    "n_action_steps": partial(whole_number, low=1, high=10**4),
    "tasks": _tasks,
    "reset_options": _reset_options,
    "keep_envs": flag,
    "episode_metrics": _episode_metrics,
    "success": _success,
    "skip_checks": _check_names,
    "info_keys": _info_keys,
    "num_workers": _workers,
    "policy_in_workers": flag,
    "backend": partial(choice, choices=("local", "ray")),
    "worker_timeout": partial(whole_number, low=1, high=10**6),
    "num_videos": partial(whole_number, low=0, high=16),
}


@dataclass(frozen=True)
class Settings:
    """`Evaluator` documents each of them."""

    env_kwargs: dict[str, Any] = field(default_factory=dict)
    num_episodes: int = 32
    num_envs: int | None = None
    seed: int = 1_000_000
    max_episode_steps: int | None = None
    deterministic: bool = True
    batched: bool = True
    clip_actions: bool | None = None
    n_obs_steps: int | None = None
    n_action_steps: int | None = None
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    reset_options: ResetOptions | None = None
    keep_envs: bool = True
    episode_metrics: dict[str, EpisodeFunction | str] = field(default_factory=dict)
    success: EpisodeFunction | str | None = None
    skip_checks: list[str] = field(default_factory=list)
    info_keys: dict[str, str] = field(default_factory=dict)
    num_workers: int = 0
    policy_in_workers: bool | None = None
    backend: str = "local"
    worker_timeout: int = 300
    num_videos: int = 0
    held_out_from: int | None = None
    """Not the user's to set: the seed of the episodes that these must differ from."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        values = parse(given, PARSERS)
        if clash := values.get("episode_metrics", {}).keys() & values.get("info_keys", {}).keys():
            raise EvalError(f"`episode_metrics` and `info_keys` both name {min(clash)!r}. Rename the function's entry.")
        if "num_episodes" not in values:
            for table in (values, *values.get("tasks", {}).values()):
                if isinstance(options := table.get("reset_options"), list):
                    table.setdefault("num_episodes", len(options))
        return cls(**values)

    def held_out(self) -> Self:
        """For episodes that no evaluation with these settings plays."""
        seed = self.seed + MAX_EPISODES if self.seed + MAX_EPISODES <= MAX_SEED else self.seed - MAX_EPISODES
        return replace(self, seed=seed, held_out_from=self.seed)

    def of_task(self, name: str) -> Self:
        task = {key: value for key, value in self.tasks[name].items() if key != "env"}
        return replace(self, tasks={}, **task | {"env_kwargs": self.env_kwargs | task.get("env_kwargs", {})})

    @property
    def success_key(self) -> str | None:
        return None if self.success is None or _is_function(self.success) else str(self.success)

    @property
    def total_episodes(self) -> int:
        return sum(task.get("num_episodes", self.num_episodes) for task in self.tasks.values()) or self.num_episodes

    @property
    def workers(self) -> int:
        """Ray has at least one, and none is started that would have no episode."""
        return min(max(self.num_workers, self.backend == "ray"), self.total_episodes)

    def step_cap(self, env_limit: int | None) -> int:
        # A declared limit can be out of date, so only the env itself ends an episode by it.
        return self.max_episode_steps or max(env_limit or 0, FALLBACK_STEP_CAP)
