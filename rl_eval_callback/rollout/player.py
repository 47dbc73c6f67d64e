"""Plays jobs on envs that it keeps. Each process that evaluates has one player for each task."""

import math
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from rl_eval_callback.checks import env_statistics, same_task
from rl_eval_callback.checks.actor import CheckedActor, Findings
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.envs.opening import open_envs
from rl_eval_callback.envs.source import EnvSource, Reopen
from rl_eval_callback.envs.starts import Starts
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks, StartOver, blamed_on
from rl_eval_callback.isolation import isolated
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.episode_functions import EpisodeFunctions
from rl_eval_callback.rollout.info_values import InfoValues, keys_of_every_step
from rl_eval_callback.rollout.loop import play
from rl_eval_callback.rollout.observers import (
    Observer,
    OnProgress,
    OnStep,
    OutOfBounds,
    Progress,
    Repetition,
    Scores,
    StepHook,
)
from rl_eval_callback.rollout.outcome import Outcome, Recognised
from rl_eval_callback.rollout.plan import Job, plan
from rl_eval_callback.rollout.tracks import Path
from rl_eval_callback.rollout.video import MAX_FRAMES, Camera

_EPISODES_TO_TRY_CLIPPED = 2
_STEPS_OF_A_CHECK = 8


class Attempt(NamedTuple):
    """All that one try at a job needs."""

    subject: Subject
    job: Job
    checks: Checks
    threads: int
    """How many torch had before the isolation."""
    on_step: OnStep | None
    progress: Progress | None
    is_recheck: bool = False
    """Whether it replays scored episodes for a check."""


class Player:
    def __init__(self, source: EnvSource, name: str | None) -> None:
        self._source, self._name = source, name
        self._settings = source.settings
        self._envs: EnvBatch | None = None
        self._task: Task | None = None
        self._findings = Findings()
        self._renderer_works = False
        self._read_by_functions: set[Path] = set()

    def play(
        self, subject: Subject, job: Job, on_step: OnStep | None = None, on_progress: OnProgress | None = None
    ) -> Outcome:
        started, checks = time.perf_counter(), Checks(self._settings.skip_checks, job.checks_refuse)
        progress = Progress(on_progress) if on_progress else None
        if progress is not None:
            checks.pulse = progress.pulse
        attempt = Attempt(subject, job, checks, torch.get_num_threads(), on_step, progress)
        structures = [*subject.structures, *[subject.functions_structure] * subject.has_functions]
        # Lightning validates and tests in inference mode.
        with torch.inference_mode(False), isolated(structures, subject.module), blamed_on("The evaluation"):
            try:
                outcome = self._settle(attempt)
                left_bounds = any(count for count, _ in outcome.out_of_bounds.values())
                if job.clips is None and left_bounds and not job.replay:
                    self._check_clipping(attempt, outcome)
                # An episode that a check has cut short would be a poor proof that the envs may be reused.
                if self._envs and self._envs.copies.can_build and (job.only_checks or not self._settings.keep_envs):
                    self.close()
            except BaseException:
                with suppress(Exception):  # An env that has raised may be unusable, and may fail to close too.
                    self.close()
                raise
        outcome.notes, outcome.duration_s = checks.notes, time.perf_counter() - started
        return outcome

    def close(self) -> None:
        envs, self._envs, self._task = self._envs, None, None
        if envs is not None:
            with kept_generators():
                envs.close()

    def _settle(self, attempt: Attempt) -> Outcome:
        """Each start over has learned something that holds from then on, so there are few."""
        while True:
            try:
                with ExitStack() as stack:
                    return self._play(attempt, stack)
            except Reopen as reopen:
                self.close()
                self._source = reopen.source
            except StartOver:
                pass

    def _play(self, attempt: Attempt, stack: ExitStack) -> Outcome:
        settings, (subject, job, checks, threads, *_) = self._settings, attempt
        is_new = self._envs is None
        envs = self._envs = self._envs or open_envs(replace(self._source, off_limits=subject.training.cores), checks)
        normalizer = self._prepare(envs, attempt, stack)
        if is_new:
            same_task.check_row_tasks(envs, settings.num_episodes, checks)
        reader = Reader.of(settings, envs.rows, bool(job.clips))
        pipeline = Pipeline(subject, normalizer, reader, envs.action_space, stack)
        actor = CheckedActor(pipeline, envs, checks, self._findings, threads)
        outcome = self._roll_out(envs, actor, attempt, stack)
        if not outcome.episodes or job.replay:
            return outcome
        actor.finish()
        if is_new:
            env_statistics.check_other_wrappers(envs.env, checks)
        envs.copies.prove_reuse(outcome.steps // (1 if envs.independent else envs.rows))
        envs.copies.compare_held_out_starts()
        outcome.replayable = {self._name} if envs.replayable else set()
        assert self._task is not None
        outcome.recognised = Recognised(
            actor.describe_policy(),
            actor.describe_normalizer(),
            envs.kind,
            envs.rows,
            envs.step_limit,
            self._task,
        )
        return outcome

    def _prepare(self, envs: EnvBatch, attempt: Attempt, stack: ExitStack) -> Normalizer | None:
        """Make the envs ready. Gives the normalizer, unless their own wrapper now applies it."""
        subject, checks, normalizer = attempt.subject, attempt.checks, attempt.subject.normalizer
        first = attempt.job.share.of(self._settings.num_episodes).start if envs.independent else 0
        self._task = self._task or same_task.evaluation_task(envs.env, self._source)
        with ExitStack() as trial:
            lent = normalizer is not None and normalizer.lend(envs.env, trial)
        env_statistics.check_known_normalizers(envs.env, normalizer, lent)
        same_task.check_training_task(self._task, subject.training.tasks, normalizer is not None, checks)
        lend = normalizer.lend if normalizer is not None and lent else lambda env, stack: None
        with blamed_on("The env's first reset"):
            stack.enter_context(envs.ready(lend, checks, keys_of_every_step(self._settings, subject), first))
        return None if lent else normalizer

    def _roll_out(self, envs: EnvBatch, actor: CheckedActor, attempt: Attempt, stack: ExitStack) -> Outcome:
        settings, scores, repetition = self._settings, Scores(envs), Repetition()
        values = InfoValues(envs, settings, attempt.subject, scores.episodes)
        bounds = OutOfBounds(envs) if OutOfBounds.applies_to(envs.action_space) else None
        job, functions = attempt.job, None
        if attempt.subject.has_functions and not job.replay and not job.only_checks:
            # An env that we were handed cannot be rewound, so nothing may be left to a second try.
            read = self._read_by_functions if envs.copies.can_build and attempt.on_step is None else None
            functions = EpisodeFunctions(attempt.subject, scores.episodes, read)
        camera = None if attempt.is_recheck else self._camera(envs, attempt)
        hook = attempt.on_step and StepHook(envs, attempt.on_step)
        if progress := attempt.progress:
            progress.finished = scores.episodes
        observers: list[Observer] = [
            each for each in (scores, values, functions, repetition, bounds, camera, hook, progress) if each
        ]
        if camera:
            stack.callback(camera.close)
        cap = settings.step_cap(envs.step_limit)
        cap = min(cap, _STEPS_OF_A_CHECK) if job.only_checks else cap
        for run in plan(settings.num_episodes, envs.rows, job, not (envs.independent and settings.deterministic)):
            while run:
                run = run[play(envs, actor, run, observers, cap, self._name) :]
        values.refuse_misspelt()
        self._renderer_works |= bool(camera and camera.renderer_works)
        return Outcome(
            scores.episodes,
            out_of_bounds=bounds.counts if bounds else {},
            steps=scores.steps,
            paths={(self._name, repetition.path)} if scores.episodes else set(),
            videos=camera.videos if camera else {},
        )

    def _camera(self, envs: EnvBatch, attempt: Attempt) -> Camera | None:
        lengths = attempt.job.replay
        if not lengths and self._settings.num_videos and (attempt.job.only_checks or not envs.replayable):
            length = min(filter(None, (envs.step_limit, self._settings.max_episode_steps)), default=MAX_FRAMES - 1)
            lengths = dict.fromkeys(range(self._settings.num_videos if self._name is None else 1), length)
        return Camera(envs, lengths, self._renderer_works, attempt.checks) if lengths else None

    def _check_clipping(self, attempt: Attempt, outcome: Outcome) -> None:
        """Nothing tells whether training clips. So play the worst offenders clipped, and see whether it matters."""
        outcome.tried_clipping = True
        if not attempt.checks.wants("clipping"):
            return
        ranked = sorted(outcome.episodes.values(), key=lambda each: -outcome.out_of_bounds[each.index][0])
        worst = ranked[:_EPISODES_TO_TRY_CLIPPED]

        def repeats(clips: bool) -> bool:
            job = replace(attempt.job, replay={each.index: each.length for each in worst}, clips=clips)
            again = self._settle(attempt._replace(job=job, on_step=None, is_recheck=True)).episodes
            return all(
                math.isclose(each.reward, again[each.index].reward, rel_tol=1e-5, abs_tol=1e-9) for each in worst
            )

        advice = (
            "Pass `clip_actions=True` if training clips its actions to the bounds, and `clip_actions=False` if not."
        )
        is_repeatable = self._envs is not None and self._envs.copies.starts is not Starts.CHANCE
        if is_repeatable and repeats(clips=True):
            return
        if is_repeatable and repeats(clips=False):
            attempt.checks.fail(
                "clipping",
                f"The policy's actions leave the action space, and clipping them changes the score. {advice}",
            )
        else:
            attempt.checks.note(f"The policy's actions leave the action space, and are played unclipped. {advice}")
