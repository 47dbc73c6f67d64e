"""The tasks of an evaluation. Without `tasks` there is one, whose name is None.

Their episodes stand in one line, task after task, and a worker's share is a stretch of that line. So each worker builds
the envs of few tasks.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.player import Player
from rl_eval_callback.selectors import function_named
from rl_eval_callback.settings import Settings


@dataclass(frozen=True)
class Suite:
    sources: dict[str | None, EnvSource]

    @classmethod
    def of(cls, env: object, settings: Settings) -> Self:
        if not settings.tasks:
            return cls({None: _source(env, settings)})
        sources: dict[str | None, EnvSource] = {}
        for name, task in settings.tasks.items():
            if task.get("env", env) is None:
                raise EvalError(f"The task {name!r} has no env. Give it one, or pass `env` for the tasks to share.")
            try:
                sources[name] = _source(task.get("env", env), settings.of_task(name))
            except EvalError as error:
                raise _in_task(name, error) from error.__cause__
        return cls(sources)

    @property
    def owned(self) -> bool:
        return all(source.owned for source in self.sources.values())

    def positions(self) -> Iterator[tuple[str | None, range]]:
        first = 0
        for name, source in self.sources.items():
            yield name, range(first, first := first + source.settings.num_episodes)


class SuitePlayer:
    def __init__(self, suite: Suite) -> None:
        self._positions = dict(suite.positions())
        self._players = {name: Player(source, name) for name, source in suite.sources.items()}

    def play(self, subject: Subject, job: Job, on_step: OnStep | None, on_progress: OnProgress | None) -> Outcome:
        total, parts = sum(map(len, self._positions.values())), list[Outcome]()

        def report(finished: int, step: int) -> None:
            assert on_progress is not None
            on_progress(finished + sum(len(part.episodes) for part in parts), step)

        for name, positions in self._positions.items():
            replay = {each - positions.start: length for each, length in job.replay.items() if each in positions}
            own = replace(job, share=job.share.within(positions, total), replay=replay)
            episodes = own.share.of(len(positions))
            if not (replay if job.replay else 0 in episodes if job.only_checks else own.share.low < own.share.high):
                continue
            try:
                parts.append(
                    _shifted(self._players[name].play(subject, own, on_step, on_progress and report), positions)
                )
            except EvalError as error:
                if name is None:
                    raise
                raise _in_task(name, error) from error.__cause__
        return replace(merge(parts), duration_s=sum(part.duration_s for part in parts))

    def close(self) -> None:
        with ExitStack() as stack:
            for player in self._players.values():
                stack.callback(player.close)


def _source(env: object, settings: Settings) -> EnvSource:
    """Without the functions of an episode, which travel with the policy."""
    options = settings.reset_options
    options = function_named("reset_options", options) if isinstance(options, str) else options
    return EnvSource.of(env, replace(settings, episode_metrics={}, success=settings.success_key, reset_options=options))


def _shifted(outcome: Outcome, positions: range) -> Outcome:
    """From a task's own indices to positions in the line."""
    return replace(
        outcome,
        episodes={positions[index]: each for index, each in outcome.episodes.items()},
        out_of_bounds={positions[index]: each for index, each in outcome.out_of_bounds.items()},
        videos={positions[index]: each for index, each in outcome.videos.items()},
    )


def _in_task(name: str, error: EvalError) -> EvalError:
    return type(error)(f"In the task {name!r}: {error}")
