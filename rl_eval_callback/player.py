"""Plays jobs on envs that it keeps. There is one player in each process that evaluates."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from rl_eval_callback.envs import open_rows
from rl_eval_callback.envs.info import refuse_misspelt
from rl_eval_callback.envs.protocol import UNSEEDED, OnStep, Rows
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError, blamed_on
from rl_eval_callback.isolation import isolated
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.normalizers import learns_its_own
from rl_eval_callback.normalizers.drift import steady_means
from rl_eval_callback.outcome import Outcome, Recognised
from rl_eval_callback.plan import Job, plan, round_of
from rl_eval_callback.policies.actor import Actor
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout import rollout
from rl_eval_callback.video import MAX_FRAMES, Camera

OnProgress = Callable[[int, int], None]
"""Hears the number of finished episodes, and the step of the longest one that is still running."""

PROGRESS_INTERVAL_S = 0.2


class Player:
    def __init__(self, source: EnvSource) -> None:
        self._source = source
        self._settings = source.settings
        self._rows: Rows | None = None
        self._renderer_works = False

    def play(
        self, subject: Subject, job: Job, on_step: OnStep | None = None, on_progress: OnProgress | None = None
    ) -> Outcome:
        started, self._threads = time.perf_counter(), torch.get_num_threads()
        with isolated(subject.reach, subject.module), blamed_on("The evaluation"):
            try:
                outcome = self._play(subject, job, on_step, on_progress)
            except BaseException:
                with suppress(Exception):  # An env that has raised may be unusable, and may fail to close too.
                    self.close()
                raise
        outcome.duration_s = time.perf_counter() - started
        return outcome

    def close(self) -> None:
        rows, self._rows = self._rows, None
        if rows is not None:
            with kept_generators():
                rows.close()

    def _play(self, subject: Subject, job: Job, on_step: OnStep | None, on_progress: OnProgress | None) -> Outcome:
        settings, outcome = self._settings, Outcome()
        if self._rows is None:
            self._rows = open_rows(replace(self._source, off_limits=subject.training.cores))
        rows = self._rows
        with ExitStack() as stack:
            statistics = subject.statistics
            lent = self._lend_statistics(subject, rows.env, stack)
            stack.enter_context(rows.playing(statistics.install if statistics and lent else _as_it_is, on_step))
            actor = Actor(subject, rows, settings, None if lent else statistics, self._threads, stack)
            watchers: list[Callable[[int], None]] = []
            if on_progress is not None:
                watchers.append(_throttled(on_progress, rows, outcome))
            if camera := self._camera(rows, job):
                stack.callback(camera.close)
                watchers.append(camera)
            with steady_means(rows.env):
                for run in self._runs(rows, actor, job):
                    outcome.episodes += rollout(rows, actor, run, settings.seed, watchers)
            actor.finish()
            if outcome.episodes:
                reported = {key for episode in outcome.episodes for key in episode.info}
                refuse_misspelt(settings.info_keys.keys() - reported, settings.info_keys, rows.last_info())
        if camera:
            outcome.videos, outcome.notes, self._renderer_works = camera.videos, camera.notes, camera.renderer_works
        outcome.notes |= rows.notes
        if outcome.episodes:
            normalizer = f"{statistics.description}, frozen" if statistics else actor.describe_normalizer() or "none"
            outcome.recognised = Recognised(
                actor.describe_policy(), normalizer, rows.kind, rows.count, rows.step_limit, _replayable(rows)
            )
        return outcome

    def _lend_statistics(self, subject: Subject, env: Any, stack: ExitStack) -> bool:
        """Whether the evaluation env's own wrapper now applies training's statistics."""
        statistics = subject.statistics
        lent = statistics is not None and statistics.install(env, stack)
        if not lent and learns_its_own(env):
            twice = statistics is not None or subject.normalizer is not None
            raise EvalError(
                "The evaluation env normalizes observations with blank statistics of its own"
                + (", and `normalizer` would normalize them again. Leave that wrapper out, or" if twice else ". So")
                + " name the training env in `normalizer`, as in `normalizer='envs'`."
            )
        if not lent and statistics is not None and statistics.followed_by:
            raise EvalError(
                f"The training env applies {', '.join(statistics.followed_by)} as or after it normalizes, and the "
                "evaluation env has no normalizer in that place. Pass the factory that builds the training env."
            )
        has_normalizer = statistics is not None or subject.normalizer is not None
        subject.training.check_env(env, bare_id=self._source.spec is not None, has_normalizer=has_normalizer)
        return lent

    def _runs(self, rows: Rows, actor: Actor, job: Job) -> list[range]:
        episodes = self._settings.num_episodes
        whole_rounds = not (rows.independent and self._settings.deterministic)
        if not job.replay:
            return plan(episodes, rows.count, job.share, whole_rounds=whole_rounds, refill=not actor.recurrent)
        runs = (
            round_of(index, episodes, rows.count) if whole_rounds else range(index, index + 1) for index in job.replay
        )
        return list(dict.fromkeys(runs))

    def _camera(self, rows: Rows, job: Job) -> Camera | None:
        if job.replay:
            return Camera(rows, job.replay, self._renderer_works)
        if not self._settings.num_videos or _replayable(rows):
            return None
        length = min(filter(None, (rows.step_limit, self._settings.max_episode_steps)), default=MAX_FRAMES - 1)
        return Camera(rows, dict.fromkeys(range(self._settings.num_videos), length), self._renderer_works)


def _replayable(rows: Rows) -> bool:
    return rows.independent and UNSEEDED not in rows.notes


def _as_it_is(env: Any, stack: ExitStack) -> None:
    pass


def _throttled(on_progress: OnProgress, rows: Rows, outcome: Outcome) -> Callable[[int], None]:
    due = time.monotonic() + PROGRESS_INTERVAL_S

    def watch(finished: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + PROGRESS_INTERVAL_S
            on_progress(len(outcome.episodes) + finished, max(rows.running().values(), default=0))

    return watch
