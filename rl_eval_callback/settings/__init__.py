"""The parsed settings of an evaluation, and what follows from them. `table.py` declares each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rl_eval_callback.errors import EvalError
from rl_eval_callback.settings.declaring import rows_of
from rl_eval_callback.settings.parsers import is_function, parse, usable_cores
from rl_eval_callback.settings.table import MAX_EPISODES, MAX_SEED, EpisodeFunction, OfAnEvaluation, ResetOptions

__all__ = ["DEFAULT_ROWS", "MAX_EPISODES", "PARSERS", "EpisodeFunction", "ResetOptions", "Settings", "usable_cores"]

DEFAULT_ROWS = 32
FALLBACK_STEP_CAP = 30_000  # Above Atari's undeclared limit of 27,000.
PARSERS = {name: setting.parser for name, setting in rows_of(OfAnEvaluation).items()}


@dataclass(frozen=True)
class Settings(OfAnEvaluation):
    held_out_from: int | None = None
    """In a held-out evaluation, the seed of the usual one. The user does not set it."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        values = parse(given, PARSERS)
        if clash := values.get("episode_metrics", {}).keys() & values.get("info_keys", {}).keys():
            raise EvalError(f"`episode_metrics` and `info_keys` both name {min(clash)!r}. Rename the function's entry.")
        if values.get("stop_on_success") and is_function(values.get("success")):
            raise EvalError(
                "`stop_on_success` needs success from `info` at each step, but `success` is a function, which is only "
                "called once an episode is over. Let the env or a wrapper set info['success'], and leave `success` out."
            )
        if "num_episodes" not in values:
            for table in (values, *values.get("tasks", {}).values()):
                if isinstance(options := table.get("reset_options"), list):
                    table.setdefault("num_episodes", len(options))
        return cls(**values)

    def held_out(self) -> Self:
        """The same settings with other seeds, so that the episodes differ from those of the usual evaluation."""
        seed = self.seed + MAX_EPISODES if self.seed + MAX_EPISODES <= MAX_SEED else self.seed - MAX_EPISODES
        return replace(self, seed=seed, held_out_from=self.seed)

    def of_task(self, name: str) -> Self:
        task = {key: value for key, value in self.tasks[name].items() if key != "env"}
        return replace(self, tasks={}, **task | {"env_kwargs": self.env_kwargs | task.get("env_kwargs", {})})

    @property
    def success_key(self) -> str | None:
        return None if self.success is None or is_function(self.success) else str(self.success)

    @property
    def total_episodes(self) -> int:
        return sum(task.get("num_episodes", self.num_episodes) for task in self.tasks.values()) or self.num_episodes

    @property
    def workers(self) -> int:
        """How many workers to start: at least one under Ray, and never more than there are episodes."""
        return min(max(self.num_workers, self.backend == "ray"), self.total_episodes)

    def step_cap(self, env_limit: int | None) -> int:
        """The most steps that we let an episode take, given the limit that the env declares."""
        # A declared limit can be out of date, so only the env itself ends an episode by it.
        return self.max_episode_steps or max(env_limit or 0, FALLBACK_STEP_CAP)
