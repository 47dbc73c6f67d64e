"""The tasks of an evaluation. Without `tasks` there is one, whose name is None.

Their episodes stand in one line, task after task, and a worker's shard is a stretch of that line. So each worker builds
the envs of few tasks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice, takewhile
from typing import Self

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import Checks, EvalError, named_task
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.jobs import Job, Shard
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.rollout.player import Player
from rl_eval_callback.rollout.policy_checks import PolicyChecks
from rl_eval_callback.rollout.providers import EnvProvider, LocalProvider
from rl_eval_callback.rollout.shared_batch import CannotShare, SharedProvider, SharingTask
from rl_eval_callback.settings import DEFAULT_ROWS, Settings
from rl_eval_callback.settings.selectors import function_named
from rl_eval_callback.support.generators import kept_generators

ProviderOf = Callable[[str | None, EnvSource], EnvProvider]


@dataclass(frozen=True)
class Suite:
    """Where each task's envs come from."""

    sources: dict[str | None, EnvSource]

    @classmethod
    def of(cls, env: object, settings: Settings) -> Self:
        if not settings.tasks:
            return cls({None: _source(env, settings)})
        sources: dict[str | None, EnvSource] = {}
        for name, task in settings.tasks.items():
            if task.get("env", env) is None:
                raise EvalError(f"The task {name!r} has no env. Give it one, or pass `env` for the tasks to share.")
            with named_task(name):
                sources[name] = _source(task.get("env", env), settings.of_task(name))
        return cls(sources)

    @property
    def owned(self) -> bool:
        return all(source.owned for source in self.sources.values())

    def positions(self) -> Iterator[tuple[str | None, range]]:
        first = 0
        for name, source in self.sources.items():
            yield name, range(first, first := first + source.settings.num_episodes)


class TaskGroup:
    """Tasks that share a batch."""

    def __init__(
        self,
        names: list[str],
        positions: dict[str | None, range],
        providers: dict[str | None, EnvProvider],
        settings: dict[str | None, Settings],
        policy_checks: PolicyChecks,
    ) -> None:
        first = positions[names[0]].start
        self.positions = range(first, positions[names[-1]].stop)
        rows = {name: range(positions[name].start - first, positions[name].stop - first) for name in names}
        self._members = [SharingTask(name, providers[name], settings[name], rows[name]) for name in names]
        self._provider = SharedProvider(len(self.positions))
        self._player = Player(
            self._provider, replace(settings[names[0]], num_episodes=len(self.positions)), names[0], policy_checks
        )
        self.played_apart: set[str] = set()

    def play(
        self, agent: Agent, jobs: dict[str | None, Job], on_step: OnStep | None, on_progress: OnProgress | None
    ) -> Outcome | None:
        """Play the first of the `jobs` together with those after it that fit, and remove them from `jobs`."""
        members = [each for each in self._members if each.name in jobs]
        members = list(takewhile(lambda each: each.name not in self.played_apart, members))
        while members:
            try:
                self._provider.playing = members
                with named_task(*(each.name for each in members)):
                    outcome = self._player.play(agent, self._joined(members, jobs), on_step, on_progress)
            except CannotShare as misfit:
                self.played_apart.update(each.name for each in misfit.played_apart)
                members = members[: members.index(misfit.member)]
            else:
                for member in members:
                    del jobs[member.name]
                return outcome
        return None

    def _joined(self, members: list[SharingTask], jobs: dict[str | None, Job]) -> Job:
        played = [member.rows[index] for member in members for index in jobs[member.name].shard.of(len(member.rows))]
        replay = {each.rows[index]: length for each in members for index, length in jobs[each.name].replay.items()}
        ends = (played[0], played[-1] + 1) if played else (0, 0)
        shard = Shard(*(Fraction(end, len(self.positions)) for end in ends))
        return replace(jobs[members[0].name], shard=shard, replay=replay)


class SuitePlayer:
    """Hands each task, or each group that shares a batch, its part of a job."""

    def __init__(self, suite: Suite, provider_of: ProviderOf, policy_checks: PolicyChecks) -> None:
        self._positions = dict(suite.positions())
        self._providers = {name: provider_of(name, source) for name, source in suite.sources.items()}
        self._players = {
            name: Player(self._providers[name], each.settings, name, policy_checks)
            for name, each in suite.sources.items()
        }
        self._settings = {name: source.settings for name, source in suite.sources.items()}
        self._groups: dict[str | None, TaskGroup] = {}
        for names in _groups(self._positions, next(iter(self._settings.values()))):
            self._groups |= dict.fromkeys(
                names, TaskGroup(names, self._positions, self._providers, self._settings, policy_checks)
            )

    def start_simulator(self, job: Job) -> None:
        """Build the first env before a policy is unpickled. Some simulators' modules need their app running."""
        for name, _ in islice(self._jobs(job), 1):
            if isinstance(provider := self._providers[name], LocalProvider) and not provider.has_started:
                with kept_generators(), named_task(name):
                    provider.build(Checks(self._settings[name].skip_checks))

    def play(self, agent: Agent, job: Job, on_step: OnStep | None, on_progress: OnProgress | None) -> Outcome:
        parts: list[Outcome] = []

        def report(finished: int, step: int) -> None:
            assert on_progress is not None
            on_progress(finished + sum(len(part.episodes) for part in parts), step)

        jobs, progress = dict(self._jobs(job)), on_progress and report
        while jobs:
            name = next(iter(jobs))
            group = None if job.only_checks else self._groups.get(name)
            if group is None or name in group.played_apart:
                with named_task(name):
                    outcome = self._players[name].play(agent, jobs.pop(name), on_step, progress)
                parts.append(_shifted(outcome, self._positions[name]))
            elif (shared := group.play(agent, jobs, on_step, progress)) is not None:
                parts.append(_shifted(shared, group.positions))
        return replace(merge(parts), duration_s=sum(part.duration_s for part in parts))

    def close(self) -> None:
        with ExitStack() as stack:
            for provider in self._providers.values():
                stack.callback(provider.close)

    def _jobs(self, job: Job) -> Iterator[tuple[str | None, Job]]:
        total = sum(map(len, self._positions.values()))
        for name, positions in self._positions.items():
            replay = {each - positions.start: length for each, length in job.replay.items() if each in positions}
            shard = job.shard.within(positions, total)
            has_work = 0 in shard.of(len(positions)) if job.only_checks else shard.low < shard.high
            if replay or (has_work and not job.replay):
                own = replace(job, shard=shard, replay=replay)
                yield name, replace(own, is_stored=False, opening=None) if positions.start else own


def _source(env: object, settings: Settings) -> EnvSource:
    """The env's source, with settings that lack the episode functions, since those travel with the policy."""
    options = settings.reset_options
    options = function_named("reset_options", options) if isinstance(options, str) else options
    return EnvSource.of(env, replace(settings, episode_metrics={}, success=settings.success_key, reset_options=options))


def _shifted(outcome: Outcome, positions: range) -> Outcome:
    """The outcome with a task's own episode indices turned into positions in the whole suite."""
    return replace(
        outcome,
        episodes={positions[index]: each for index, each in outcome.episodes.items()},
        out_of_bounds={positions[index]: each for index, each in outcome.out_of_bounds.items()},
        videos={positions[index]: each for index, each in outcome.videos.items()},
        trajectories={positions[index]: each for index, each in outcome.trajectories.items()},
    )


def _groups(positions: dict[str | None, range], settings: Settings) -> list[list[str]]:
    """Runs of tasks that fit into one batch together. A sampling policy's noise belongs to a whole batch."""
    if not (settings.deterministic and settings.batched and settings.keep_envs):
        return []
    groups, first = list[list[str]](), 0
    for name, own in positions.items():
        if not groups or own.stop - first > (settings.num_envs or DEFAULT_ROWS):
            groups.append([])
            first = own.start
        groups[-1].append(str(name))
    return [group for group in groups if len(group) > 1]
