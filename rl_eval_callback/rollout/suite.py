"""The tasks of an evaluation. Without `tasks` there is one, whose name is None.

Their episodes stand in one line, task after task, and a worker's share is a stretch of that line. So each worker builds
the envs of few tasks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.generators import kept_generators
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.keeper import Keeper, LocalKeeper
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.player import Player
from rl_eval_callback.selectors import function_named
from rl_eval_callback.settings import Settings

KeeperOf = Callable[[str | None, EnvSource], Keeper]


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
            with _named(name):
                sources[name] = _source(task.get("env", env), settings.of_task(name))
        return cls(sources)

    @property
    def owned(self) -> bool:
        return all(source.owned for source in self.sources.values())

    def positions(self) -> Iterator[tuple[str | None, range]]:
        first = 0
        for name, source in self.sources.items():
            yield name, range(first, first := first + source.settings.num_episodes)


class SuitePlayer:
    def __init__(self, suite: Suite, keeper_of: KeeperOf) -> None:
        self._positions = dict(suite.positions())
        self._keepers = {name: keeper_of(name, source) for name, source in suite.sources.items()}
        self._players = {name: Player(self._keepers[name], each.settings, name) for name, each in suite.sources.items()}
        self._settings = {name: source.settings for name, source in suite.sources.items()}

    def start_simulator(self, job: Job) -> None:
        """Before a policy is unpickled, since some simulators' modules cannot be imported until their app runs."""
        for name, _ in islice(self._jobs(job), 1):
            if isinstance(keeper := self._keepers[name], LocalKeeper) and not keeper.has_started:
                with kept_generators(), _named(name):
                    keeper.build(Checks(self._settings[name].skip_checks))

    def play(self, subject: Subject, job: Job, on_step: OnStep | None, on_progress: OnProgress | None) -> Outcome:
        parts: list[Outcome] = []

        def report(finished: int, step: int) -> None:
            assert on_progress is not None
            on_progress(finished + sum(len(part.episodes) for part in parts), step)

        for name, own in self._jobs(job):
            with _named(name):
                outcome = self._players[name].play(subject, own, on_step, on_progress and report)
            parts.append(_shifted(outcome, self._positions[name]))
        return replace(merge(parts), duration_s=sum(part.duration_s for part in parts))

    def close(self) -> None:
        with ExitStack() as stack:
            for keeper in self._keepers.values():
                stack.callback(keeper.close)

    def _jobs(self, job: Job) -> Iterator[tuple[str | None, Job]]:
        total = sum(map(len, self._positions.values()))
        for name, positions in self._positions.items():
            replay = {each - positions.start: length for each, length in job.replay.items() if each in positions}
            share = job.share.within(positions, total)
            has_work = 0 in share.of(len(positions)) if job.only_checks else share.low < share.high
            if replay or (has_work and not job.replay):
                yield name, replace(job, share=share, replay=replay)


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


@contextmanager
def _named(task: str | None) -> Iterator[None]:
    try:
        yield
    except EvalError as error:
        if task is None:
            raise
        raise type(error)(f"In the task {task!r}: {error}") from error.__cause__
