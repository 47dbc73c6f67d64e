"""One evaluation on its way: the episodes are played and shared among ranks, then filmed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from rl_eval_callback.checks.cap import ended_by_default_cap
from rl_eval_callback.checks.same_as_scored import other_opening
from rl_eval_callback.errors import Checks, EvalError, Failure, blamed_on
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.jobs import Job, Noise, Shard
from rl_eval_callback.rollout.metrics import summarize
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, SetupSummary, merge
from rl_eval_callback.rollout.video import NoRenderer, most_informative
from rl_eval_callback.settings import Settings
from rl_eval_callback.settings.selectors import function_named
from rl_eval_callback.workers.in_process import Deferred
from rl_eval_callback.workers.protocol import Payload, Pending, Runner
from rl_eval_callback.workers.snapshot import snapshot

ONE_EPISODE_MANY_TIMES = (
    "All episodes had the same observations, so the score is that of one episode, and there are no intervals. Let "
    "the env's start depend on its seed, or pass `num_episodes=1`."
)
NOTHING_TO_STOP_ON = (
    "`stop_on_success` has ended no episode, since none has reported info['success'] or info['is_success']. If the env "
    "reports it under another key, name that in `success`."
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


class PendingScore:
    """Takes the agent at once. All ranks construct it and call `advance` together, and all fail if one does."""

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        agent: Callable[[], Agent],
        group: Group,
        job: Job,
        on_step: OnStep | None = None,
        film: Sequence[int] = (),
    ) -> None:
        """`film` names episodes to film instead of the most informative ones."""
        self._film, self._job, self._on_step = film, job, on_step
        self._runner = runner
        self._settings = settings
        self._group = group
        self.ranks = group.size
        self.only_checks, self.plays_meanwhile = job.only_checks, runner.plays_meanwhile
        self.replayable: set[str | None] = set()
        self._scores: EvalResult | None = None
        self.setup: SetupSummary | None = None
        self.notes: dict[str, str] = {}
        self.tried_clipping = False
        self.for_checkpoint = Outcome()
        """Its `memory`, `sample` and `opening`."""
        try:
            self._payload = self._take(lambda: _with_functions(agent(), settings))
            self._submit()
        except EvalError as error:
            self._pending = _failing(error)

    @property
    def noise(self) -> Noise:
        return self._job.noise

    def ready(self) -> bool:
        """Whether `advance` would not have to wait for a worker of this rank."""
        return self._pending.done()

    def advance(self, on_progress: OnProgress | None = None) -> EvalResult | None:
        """Wait for the stage that is running. Gives the result after the last stage."""
        if self._scores is not None:
            return self._with_videos(self._scores, on_progress)
        outcome = self._collect(on_progress)
        if outcome.noise_needed:
            self._job = replace(self._job, noise=max(outcome.noise_needed, key=lambda each: each.value))
            self._submit()
            return None
        self.setup, self.replayable = outcome.setup, outcome.replayable
        self.for_checkpoint = Outcome(memory=outcome.memory, sample=outcome.sample, opening=outcome.opening)
        if self.only_checks:
            return EvalResult((), {})
        scores, self.tried_clipping = self._result_of(outcome), outcome.tried_clipping
        episodes, chosen = scores.episodes, list(self._film)
        if not chosen and self._settings.num_videos:
            filmable = [at for at, each in enumerate(episodes) if at in scores.videos or each.task in self.replayable]
            chosen = most_informative(scores, filmable, self._settings.num_videos)
            chosen = chosen if self.replayable or self._settings.tasks else list(scores.videos)
        scores, self._chosen = replace(scores, videos=_picked(scores.videos, chosen)), chosen
        replay = {position: episodes[position].length for position in chosen if position not in scores.videos}
        if not replay:
            return scores
        self._scores = scores
        if self._group.rank == 0:
            self._pending = self._runner.submit(self._payload, replace(self._job, replay=replay))
        else:
            self._pending = Deferred(lambda _: Outcome())
        return None

    @property
    def has_scores(self) -> bool:
        return self._scores is not None

    def salvage(self, is_ready: bool) -> EvalResult | None:
        """The scores, if they are there without waiting. `is_ready` says whether every rank is."""
        return (self.advance() if is_ready else None) or self._scores

    def _submit(self) -> None:
        job = replace(self._job, shard=Shard().part(self._group.rank, self._group.size))
        self._pending = self._runner.submit(self._payload, job, self._on_step)

    def _result_of(self, outcome: Outcome) -> EvalResult:
        settings, episodes = self._settings, [episode for _, episode in sorted(outcome.episodes.items())]
        checks = Checks(settings.skip_checks, self._job.checks_refuse, self.notes)
        checks.report(ended_by_default_cap(episodes, settings))
        if self._job.opening and (message := other_opening(self._job.opening, outcome.opening)):
            self._note(message)
        summed = [key for key, how in settings.info_keys.items() if how == "sum"]
        metrics = summarize(episodes, summed) | {"duration_s": outcome.duration_s}
        if outcome.out_of_bounds:
            metrics["out_of_bounds_rate"] = outcome.out_of_bounds_rate()
        if outcome.is_one_episode_many_times():
            metrics = {name: value for name, value in metrics.items() if not name.endswith(("_ci_low", "_ci_high"))}
            self._note(ONE_EPISODE_MANY_TIMES)
        for key in settings.info_keys:
            if f"metrics/{key}" not in metrics:
                how = "a finite value for it" if any(key in each.info for each in episodes) else "it"
                self._note(f"`info_keys` names {key!r}, but no episode has reported {how}.")
        if settings.success_key and "success_rate" not in metrics:
            self._note(f"`success` names {settings.success_key!r}, but no episode has reported it.")
        elif settings.stop_on_success and "success_rate" not in metrics:
            self._note(NOTHING_TO_STOP_ON)
        trajectories = tuple(each.tensordict() for _, each in sorted(outcome.trajectories.items()))
        return EvalResult(tuple(episodes), metrics, outcome.videos, trajectories=trajectories)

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
        return replace(scores, videos=_picked(scores.videos | videos, self._chosen))

    def _take(self, agent: Callable[[], Agent]) -> Payload:
        """Rank 0's agent, on every rank."""
        group = self._group
        own: Payload = b""
        shared: bytes | Failure = b""
        try:
            if group.rank == 0:
                with blamed_on("Taking the policy and the normalizer"):
                    own = self._runner.take(agent())
                    if group.size > 1:
                        shared = own if isinstance(own, bytes) else snapshot(own)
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


def _with_functions(agent: Agent, settings: Settings) -> Agent:
    agent.episode_metrics = {
        name: function_named(f"episode_metrics[{name!r}]", function, agent.module)
        for name, function in settings.episode_metrics.items()
    }
    if settings.success is not None and settings.success_key is None:
        agent.success = function_named("success", settings.success)
    return agent


def _picked(videos: dict[int, bytes], positions: list[int]) -> dict[int, bytes]:
    return {position: videos[position] for position in positions if position in videos}


def _failing(error: EvalError) -> Pending:
    """The error waits its turn, so that results and failures are reported in order."""

    def fail(_: OnProgress | None) -> Outcome:
        raise error

    return Deferred(fail)
