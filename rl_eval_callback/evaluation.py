"""One evaluation on its way: the episodes are played and shared among ranks, then filmed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from rl_eval_callback.envs.protocol import OnStep
from rl_eval_callback.errors import EvalError, blamed_on
from rl_eval_callback.outcome import Failure, Outcome, Recognised, merge
from rl_eval_callback.plan import Job, Share
from rl_eval_callback.player import OnProgress
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.results import EvalResult
from rl_eval_callback.runners.in_process import Deferred
from rl_eval_callback.runners.protocol import Payload, Pending, Runner
from rl_eval_callback.runners.snapshot import snapshot
from rl_eval_callback.settings import Settings
from rl_eval_callback.video import NO_RENDERER, most_informative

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
        on_step: OnStep | None = None,
        film: Sequence[int] = (),
    ) -> None:
        """`film` names episodes to film instead of the most informative ones."""
        self._film = film
        self._runner = runner
        self._settings = settings
        self._group = group
        self.ranks = group.size
        self._scores: EvalResult | None = None
        self.recognised: Recognised | None = None
        self.notes: set[str] = set()
        try:
            self._payload = self._take(subject)
            self._pending = runner.submit(self._payload, Job(Share().part(group.rank, group.size)), on_step)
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
        summed = [key for key, how in settings.info_keys.items() if how == "sum"]
        scores = replace(EvalResult.of(outcome.episodes, outcome.duration_s, summed), videos=outcome.videos)
        for key in settings.info_keys:
            if f"metrics/{key}" not in scores.metrics:
                self.notes.add(f"`info_keys` names {key!r}, but no episode has reported it.")
        chosen = [scores.episodes[index] for index in self._film]
        if not chosen and settings.num_videos and self.recognised and self.recognised.replayable:
            chosen = most_informative(scores.episodes, settings.num_videos)
        if not chosen:
            return scores
        self._scores = scores
        replay = {episode.index: episode.length for episode in chosen}
        self._replayed = list(replay)
        if self._group.rank == 0:
            self._pending = self._runner.submit(self._payload, Job(replay=replay))
        else:
            self._pending = Deferred(lambda _: Outcome())
        return None

    def salvage(self) -> EvalResult | None:
        """The scores, if they are there without waiting."""
        return (self.advance() if self.ready() else None) or self._scores

    def _with_videos(self, scores: EvalResult, on_progress: OnProgress | None) -> EvalResult:
        count = len(scores.episodes)
        try:
            videos = self._collect(on_progress and (lambda _, step: on_progress(count, step))).videos
        except EvalError as error:
            if str(error).startswith(NO_RENDERER):
                raise
            self.notes.add(f"Filming failed; the scores stand. ({error})")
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


def _failing(error: EvalError) -> Pending:
    """The error waits its turn, so that results and failures are reported in order."""

    def fail(_: OnProgress | None) -> Outcome:
        raise error

    return Deferred(fail)
