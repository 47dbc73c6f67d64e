"""Plays jobs on envs that it keeps. Each process that evaluates has one player for each task."""

import itertools
import math
import time
from collections import ChainMap
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from rl_eval_callback.envs.batch import EnvBatch, LocalEnvs
from rl_eval_callback.errors import Checks, blamed_on
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.stand_ins import starting_over_if_overlooked
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.trying import Stage
from rl_eval_callback.rollout.checkpoint_sample import Sampler
from rl_eval_callback.rollout.double_buffering import DoubleBuffering, take_turns
from rl_eval_callback.rollout.episode_functions import EpisodeFunctions, copy_of_functions
from rl_eval_callback.rollout.info_values import InfoValues, keys_of_every_step
from rl_eval_callback.rollout.jobs import Job, Noise, runs_of
from rl_eval_callback.rollout.later_observations import LaterObservations
from rl_eval_callback.rollout.loop import play
from rl_eval_callback.rollout.observers import (
    Observer,
    OnProgress,
    OnStep,
    OutOfBounds,
    Progress,
    Repetition,
    Scores,
)
from rl_eval_callback.rollout.on_step import StepHook, StepRelay
from rl_eval_callback.rollout.outcome import Outcome, SetupSummary, merge
from rl_eval_callback.rollout.planned_actor import Experience, Judges, PlannedActor
from rl_eval_callback.rollout.policy_checks import PolicyChecks
from rl_eval_callback.rollout.providers import EnvProvider, Request
from rl_eval_callback.rollout.retrying import until_settled
from rl_eval_callback.rollout.sampling import OtherNoise, may_part_rows
from rl_eval_callback.rollout.shared_batch import CannotShare
from rl_eval_callback.rollout.tracks import Path, Tracks
from rl_eval_callback.rollout.trajectories import Trajectories
from rl_eval_callback.rollout.video import MAX_FRAMES, VideoRecorder
from rl_eval_callback.settings import DEFAULT_ROWS, Settings

_EPISODES_TO_TRY_CLIPPED = 2
_STEPS_OF_A_CHECK = 8
_NUMBERS = itertools.count()
"""Gives each job a number that is unique among all players, since those of a suite share their providers."""


class Attempt(NamedTuple):
    """All that one try at a job needs."""

    agent: Agent
    job: Job
    checks: Checks
    isolation: Isolation
    relay: StepRelay | None
    progress: Progress | None
    number: int
    is_recheck: bool = False
    """Whether it replays scored episodes for a check."""


class Observers:
    """The observers of one loop."""

    def __init__(self, envs: EnvBatch, settings: Settings, agent: Agent) -> None:
        self.scores, self._repetition = Scores(envs), Repetition()
        self._values = InfoValues(envs, settings, agent, self.scores.episodes)
        self._bounds = OutOfBounds(envs) if OutOfBounds.applies_to(envs.action_space) else None
        self.all: list[Observer] = [self.scores, self._values, self._repetition, *filter(None, [self._bounds])]
        self.trajectories: Trajectories | None = None

    def finish(self) -> Outcome:
        self._values.refuse_misspelt()
        return Outcome(
            self.scores.episodes,
            out_of_bounds=self._bounds.counts if self._bounds else {},
            steps=self.scores.steps,
            paths=self._repetition.paths,
            trajectories=self.trajectories.finished if self.trajectories else {},
        )


class Player:
    """Puts one task's envs, the actor and the observers together, and starts over where playing asks for it."""

    def __init__(
        self, provider: EnvProvider, settings: Settings, name: str | None, policy_checks: PolicyChecks
    ) -> None:
        self._provider, self._settings, self._name, self._policy_checks = provider, settings, name, policy_checks
        self._experience = Experience()
        self._renderer_works = False
        self._buffering = DoubleBuffering()
        self._read_by_functions: set[Path] = set()

    def play(
        self, agent: Agent, job: Job, on_step: OnStep | None = None, on_progress: OnProgress | None = None
    ) -> Outcome:
        started, checks = time.perf_counter(), Checks(self._settings.skip_checks, job.checks_refuse)
        progress = Progress(on_progress) if on_progress else None
        if progress is not None:
            checks.heartbeat = progress.heartbeat
        with Isolation(agent.module, agent.replacements) as isolation, blamed_on("The evaluation"):
            attempt = Attempt(
                agent, job, checks, isolation, StepRelay(on_step) if on_step else None, progress, next(_NUMBERS)
            )
            try:
                outcome = self._settle(attempt)
                left_bounds = any(count for count, _ in outcome.out_of_bounds.values())
                if job.clips is None and left_bounds and not job.replay:
                    self._check_clipping(attempt, outcome)
                # An episode that a check has cut short would be a poor proof that the envs may be reused.
                if self._envs.can_build and (job.only_checks or not self._settings.keep_envs):
                    self._provider.close()
            except OtherNoise as other:
                outcome = Outcome(noise_needed={other.noise})
            except CannotShare:
                raise
            except BaseException:
                self._provider.abandon()
                raise
        outcome.notes = checks.notes
        outcome.note_duration(time.perf_counter() - started)
        return outcome

    def _settle(self, attempt: Attempt) -> Outcome:
        def try_once() -> Outcome:
            with starting_over_if_overlooked(), ExitStack() as stack:
                return self._play(attempt, stack)

        return until_settled(try_once, envs=self._settings.num_envs or DEFAULT_ROWS)

    def _play(self, attempt: Attempt, stack: ExitStack) -> Outcome:
        settings, (agent, job, checks, isolation, *_) = self._settings, attempt
        first = job.shard.of(settings.num_episodes).start
        request = Request(agent.normalizer, agent.training, keys_of_every_step(settings, agent), first, attempt.number)
        request = request._replace(in_rounds=job.noise is not Noise.BY_EPISODE)
        envs, task, normalizes = self._provider.open(request, checks, stack)
        self._envs, envs.task, reader = envs, self._name, Reader.of(settings, envs.rows, bool(job.clips))
        stage = Stage(reader, envs.action_space, normalizes, envs.env if isinstance(envs, LocalEnvs) else None)
        judges = Judges(self._policy_checks, checks, task)
        actor = PlannedActor(agent, stage, envs, judges, self._experience, isolation, job, stack)
        cap = settings.step_cap(envs.step_limit)
        envs.cap = min(cap, _STEPS_OF_A_CHECK) if job.only_checks else cap
        envs.wants_masks = agent.may_take_mask or bool(settings.epsilon)
        if attempt.relay is not None:
            attempt.relay.begin_try(waits=envs.can_build)
        is_sampled = (job.is_stored or job.opening) and not (first or job.replay or job.only_checks)
        sampler = Sampler(envs) if is_sampled and checks.wants("same_as_scored") else None
        later = LaterObservations()
        outcome = self._roll_out(envs, actor, attempt, [later, *filter(None, [sampler])], stack)
        if not outcome.episodes or job.replay:
            return outcome
        actor.finish(later.batches)
        self._provider.finish(outcome.steps, checks)
        if attempt.relay is not None:
            attempt.relay.tell_what_waits()
            actor.after_on_step()
        if job.is_stored:
            outcome.memory, outcome.sample = actor.probe_memory_names(), actor.take_sample(sampler) if sampler else None
        outcome.is_divisible = actor.plays_episodes_apart
        outcome.opening = sampler.opening if sampler and envs.is_seeded else None
        outcome.replayable = {each.task for each in outcome.episodes.values()} if envs.replayable else set()
        descriptions = actor.describe_policy(), actor.describe_normalizer(), envs.kind
        outcome.setup = SetupSummary(*descriptions, envs.rows, envs.step_limit, task)
        return outcome

    def _roll_out(
        self, envs: EnvBatch, actor: PlannedActor, attempt: Attempt, samplers: list[Observer], stack: ExitStack
    ) -> Outcome:
        settings, job = self._settings, attempt.job
        recorder = None if attempt.is_recheck else self._make_recorder(envs, attempt)
        envs.films = recorder is not None
        if recorder:
            stack.callback(recorder.close)
        is_scored_alone = not recorder and not job.replay and not job.only_checks
        loops = self._buffering.loops if is_scored_alone else 1
        observers = [self._make_observers(envs, attempt, recorder, stack) for _ in range(loops)]
        observers[0].all += samplers
        if attempt.progress:
            attempt.progress.finished = ChainMap(*(each.scores.episodes for each in observers))
        started = time.perf_counter()
        is_own = settings.deterministic or (job.noise is Noise.BY_EPISODE and may_part_rows(envs))
        for run in runs_of(settings.num_episodes, envs.rows, job, whole_rounds=not (envs.independent and is_own)):
            take_turns([play(envs, actor, each.all, run[at::loops], settings) for at, each in enumerate(observers)])
        if is_scored_alone:
            steps = sum(each.scores.steps for each in observers)
            self._buffering.record(envs, actor.is_stateless, time.perf_counter() - started, steps)
        self._renderer_works |= bool(recorder and recorder.renderer_works)
        return replace(merge([each.finish() for each in observers]), videos=recorder.videos if recorder else {})

    def _make_observers(
        self, envs: EnvBatch, attempt: Attempt, recorder: VideoRecorder | None, stack: ExitStack
    ) -> Observers:
        observers, job = Observers(envs, self._settings, attempt.agent), attempt.job
        if (attempt.agent.has_functions or self._settings.trajectories) and not job.replay and not job.only_checks:
            self._add_tracks(observers, envs, attempt, stack)
        hook = StepHook(envs, attempt.relay.pass_on) if attempt.relay else None
        observers.all += filter(None, (recorder, hook, attempt.progress))
        return observers

    def _add_tracks(self, observers: Observers, envs: EnvBatch, attempt: Attempt, stack: ExitStack) -> None:
        """Record the steps, once for all who read them."""
        keeps_all, read, episodes = self._settings.trajectories, self._read_by_functions, observers.scores.episodes
        # An env that we were handed cannot be rewound, so nothing may be left to a second try.
        observers.all.append(tracks := Tracks(None if keeps_all or not envs.can_build else read))
        if attempt.agent.has_functions:
            copy = copy_of_functions(attempt.agent, attempt.isolation, self._experience.lessons.needs)
            observers.all.append(EpisodeFunctions(stack.enter_context(copy), tracks, episodes, read))
        if keeps_all:
            observers.trajectories = Trajectories(envs, tracks, episodes, attempt.checks)
            observers.all.append(observers.trajectories)

    def _make_recorder(self, envs: EnvBatch, attempt: Attempt) -> VideoRecorder | None:
        lengths = attempt.job.replay
        if not lengths and self._settings.num_videos and (attempt.job.only_checks or not envs.replayable):
            length = min(filter(None, (envs.step_limit, self._settings.max_episode_steps)), default=MAX_FRAMES - 1)
            count = self._settings.num_videos if self._name is None else 1
            positions = range(max(count, envs.rows))
            lengths = {position: length for position in positions if envs.identify(position)[1] in range(count)}
        return VideoRecorder(envs, lengths, self._renderer_works, attempt.checks) if lengths else None

    def _check_clipping(self, attempt: Attempt, outcome: Outcome) -> None:
        """Replay with clipping the episodes that most left the bounds, and report if that changes their return."""
        outcome.tried_clipping = True
        if not attempt.checks.wants("clipping"):
            return
        worst = outcome.most_out_of_bounds(_EPISODES_TO_TRY_CLIPPED)

        def replay_matches(clips: bool) -> bool:
            job = replace(attempt.job, replay={at: each.length for at, each in worst.items()}, clips=clips)
            again = self._settle(attempt._replace(job=job, relay=None, is_recheck=True)).episodes
            return all(
                math.isclose(each.reward, again[at].reward, rel_tol=1e-5, abs_tol=1e-9) for at, each in worst.items()
            )

        verdict = self._policy_checks.check_clipping(replay_matches, self._envs.is_seeded)
        if isinstance(verdict, str):
            attempt.checks.note(verdict)
        else:
            attempt.checks.report(verdict)
