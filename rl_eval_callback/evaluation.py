"""Evaluations on their way: the episodes are played and shared among ranks, then filmed."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.util import Finalize
from typing import Protocol, TypeVar

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError, blamed_on
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.reporting.terminal import progress_bar
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Failure, Outcome, Recognised, merge
from rl_eval_callback.rollout.plan import Job, Share
from rl_eval_callback.rollout.video import NoRenderer, most_informative, require_encoder
from rl_eval_callback.settings import Settings, usable_cores
from rl_eval_callback.workers import open_runner
from rl_eval_callback.workers.in_process import Deferred
from rl_eval_callback.workers.protocol import Payload, Pending, Runner
from rl_eval_callback.workers.snapshot import snapshot

SLOW_S = 10
ONE_EPISODE_MANY_TIMES = (
    "All episodes had the same observations, so the score is that of one episode, and there are no intervals. Let "
    "the env's start depend on its seed, or pass `num_episodes=1`."
)

T = TypeVar("T")


class Group(Protocol):
    """The ranks that share an evaluation."""

    rank: int
    size: int

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""


class Alone:
    """Implements `Group`."""

    rank = 0
    size = 1

    def broadcast(self, value: T) -> T:
        return value

    def gather(self, value: T) -> list[T]:
        return [value]


class Evaluation:
    """Takes the subject at once. All ranks construct it and call `advance` together, and all fail if one does."""

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        subject: Callable[[], Subject],
        group: Group,
        job: Job,
        on_step: OnStep | None = None,
        film: Sequence[int] = (),
    ) -> None:
        """`film` names episodes to film instead of the most informative ones."""
        self._film, self._job = film, job
        self._runner = runner
        self._settings = settings
        self._group = group
        self.ranks = group.size
        self._scores: EvalResult | None = None
        self.recognised: Recognised | None = None
        self.notes: dict[str, str] = {}
        self.tried_clipping = False
        try:
            self._payload = self._take(subject)
            self._pending = runner.submit(
                self._payload, replace(job, share=Share().part(group.rank, group.size)), on_step
            )
        except EvalError as error:
            self._pending = _failing(error)

    def ready(self) -> bool:
        """Whether `advance` would not have to wait for a worker of this rank."""
        return self._pending.done()

    def advance(self, on_progress: OnProgress | None = None) -> EvalResult | None:
        """Wait for the stage that is running. Gives the result after the last stage."""
        if self._scores is not None:
            return self._with_videos(self._scores, on_progress)
        outcome = self._collect(on_progress)
        settings, self.recognised = self._settings, outcome.recognised
        scores, self.tried_clipping = self._result_of(outcome), outcome.tried_clipping
        chosen = [scores.episodes[index] for index in self._film]
        if not chosen and settings.num_videos and self.recognised and self.recognised.replayable:
            chosen = most_informative(scores.episodes, settings.num_videos)
        if not chosen:
            return scores
        self._scores = scores
        replay = {episode.index: episode.length for episode in chosen}
        self._replayed = list(replay)
        if self._group.rank == 0:
            self._pending = self._runner.submit(self._payload, replace(self._job, replay=replay))
        else:
            self._pending = Deferred(lambda _: Outcome())
        return None

    def salvage(self) -> EvalResult | None:
        """The scores, if they are there without waiting."""
        return (self.advance() if self.ready() else None) or self._scores

    def _result_of(self, outcome: Outcome) -> EvalResult:
        info_keys, episodes = self._settings.info_keys, outcome.episodes
        result = EvalResult.of(episodes, outcome.duration_s, [key for key, how in info_keys.items() if how == "sum"])
        metrics = result.metrics
        if outcome.out_of_bounds:
            metrics["out_of_bounds_rate"] = sum(outcome.out_of_bounds.values()) / outcome.steps
        one_path = len(episodes) > 1 and len(outcome.paths) == 1 and None not in outcome.paths
        if one_path and len({(each.reward, each.length, each.success) for each in episodes}) == 1:
            metrics = {name: value for name, value in metrics.items() if not name.endswith(("_ci_low", "_ci_high"))}
            self._note(ONE_EPISODE_MANY_TIMES)
        for key in info_keys:
            if f"metrics/{key}" not in metrics:
                self._note(f"`info_keys` names {key!r}, but no episode has reported it.")
        return replace(result, metrics=metrics, videos=outcome.videos)

    def _note(self, message: str) -> None:
        self.notes[message] = message

    def _with_videos(self, scores: EvalResult, on_progress: OnProgress | None) -> EvalResult:
        count = len(scores.episodes)
        try:
            videos = self._collect(on_progress and (lambda _, step: on_progress(count, step))).videos
        except NoRenderer:
            raise
        except EvalError as error:
            self._note(f"Filming failed; the scores stand. ({error})")
            return scores
        return replace(scores, videos={index: videos[index] for index in self._replayed if index in videos})

    def _take(self, subject: Callable[[], Subject]) -> Payload:
        """Rank 0's subject, on every rank."""
        group = self._group
        own: Payload = b""
        shared: bytes | Failure = b""
        try:
            if group.rank == 0:
                with blamed_on("Taking the policy and the normalizer"):
                    own = self._runner.take(subject())
                    shared = own if isinstance(own, bytes) else snapshot(own) if group.size > 1 else b""
        except EvalError as error:
            group.broadcast(Failure.of(error))
            raise
        shared = group.broadcast(shared)
        if isinstance(shared, Failure):
            raise shared.error()
        return own if group.rank == 0 else shared

    def _collect(self, on_progress: OnProgress | None) -> Outcome:
        try:
            with blamed_on("The evaluation"):
                own = self._pending.result(on_progress)
        except EvalError as error:
            self._group.gather(Failure.of(error))
            raise
        outcome = merge(self._group.gather(own))
        self.notes |= outcome.notes
        return outcome


class Evaluations:
    """One set of settings, with the envs and workers that its evaluations share. Every interface is built on this."""

    def __init__(self, env: object, settings: Settings) -> None:
        if settings.num_videos:
            require_encoder()
        self.settings = settings
        self._source = EnvSource.of(env, settings)
        self._told: set[str] = set()
        self._tried_clipping = False
        self._runner: Runner | None = None
        self._opened()

    def run(
        self, subject: Callable[[], Subject], on_step: OnStep | None = None, film: Sequence[int] = ()
    ) -> EvalResult:
        """One evaluation from start to end, in one process of the user's."""
        with progress_bar(self.settings.num_episodes) as on_progress:
            try:
                evaluation = Evaluation(self._opened(), self.settings, subject, Alone(), self._job(), on_step, film)
                while (result := self.advance(evaluation, on_progress)) is None:
                    pass
            except BaseException as error:
                if not isinstance(error, EvalError):  # Ctrl-C: the workers would play on.
                    self.close()
                raise
        return result

    def start(
        self, subject: Callable[[], Subject], group: Group, checks_refuse: bool, clips: bool | None
    ) -> Evaluation:
        """`clips` is what training is seen to do; None where there is no training to listen to."""
        return Evaluation(self._opened(), self.settings, subject, group, self._job(checks_refuse, clips))

    def advance(self, evaluation: Evaluation, on_progress: OnProgress | None) -> EvalResult | None:
        result = evaluation.advance(on_progress)
        self._tried_clipping |= evaluation.tried_clipping
        if result is not None and self._would_gain_from_workers(evaluation, result):
            self.tell(
                "slow", f"Evaluation takes over {SLOW_S} s on one core. `num_workers='auto'` would use the others."
            )
        for key, note in sorted(evaluation.notes.items()):
            self.tell(key, note)
        return result

    def tell(self, key: str, note: str) -> None:
        if key not in self._told:
            self._told.add(key)
            warnings.warn(note, stacklevel=5)

    def close(self) -> None:
        """A later evaluation starts new envs and workers."""
        if self._runner is not None:
            self._runner = None
            self._release()

    def _job(self, checks_refuse: bool = True, clips: bool | None = None) -> Job:
        clips = clips if self.settings.clip_actions is None else self.settings.clip_actions
        return Job(checks_refuse=checks_refuse, clips=False if clips is None and self._tried_clipping else clips)

    def _would_gain_from_workers(self, evaluation: Evaluation, result: EvalResult) -> bool:
        seen, settings = evaluation.recognised, self.settings
        if result.metrics["duration_s"] < SLOW_S or settings.workers or not self._source.owned or seen is None:
            return False
        divisible = settings.num_episodes > (1 if seen.replayable and settings.deterministic else seen.rows)
        return divisible and usable_cores() > evaluation.ranks

    def _opened(self) -> Runner:
        if self._runner is None:
            self._runner = open_runner(self._source)
            # Also when a spawned rank exits on an error: it would wait for its workers forever.
            self._release = Finalize(self, self._runner.close, exitpriority=100)
        return self._runner


def _failing(error: EvalError) -> Pending:
    """The error waits its turn, so that results and failures are reported in order."""

    def fail(_: OnProgress | None) -> Outcome:
        raise error

    return Deferred(fail)
