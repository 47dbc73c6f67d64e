"""What outlasts one evaluation: the envs, the workers, and what the user has been told."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.util import Finalize

from rl_eval_callback.dispatch.pending_score import Alone, Group, PendingScore
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.reporting.terminal import progress_bar
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.checkpoint_sample import Opening
from rl_eval_callback.rollout.jobs import Job, Noise
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.rollout.video import require_encoder
from rl_eval_callback.settings import Settings, usable_cores
from rl_eval_callback.workers.protocol import Runner
from rl_eval_callback.workers.runners import depends_on_policy, open_runner

SLOW_S = 10


class Dispatcher:
    """One set of settings, with the envs and workers that its evaluations share. Every interface is built on this."""

    def __init__(self, env: object, settings: Settings) -> None:
        if settings.num_videos:
            require_encoder()
        self.settings = settings
        self._suite = Suite.of(env, settings)
        self._told: set[str] = set()
        self._tried_clipping, self._noise = False, Noise.BY_EPISODE
        self._runner: Runner | None = None
        if not depends_on_policy(settings):
            self._opened(None)

    def run(
        self,
        agent: Callable[[], Agent],
        on_step: OnStep | None = None,
        film: Sequence[int] = (),
        opening: Opening | None = None,
    ) -> EvalResult:
        """One evaluation from start to end, in one process of the user's."""
        job = self._with_experience(Job(opening=opening))
        with progress_bar(self.settings.total_episodes) as on_progress:
            try:
                evaluation = PendingScore(self._opened(agent), self.settings, agent, Alone(), job, on_step, film)
                while (result := self.advance(evaluation, on_progress)) is None:
                    pass
            except BaseException as error:
                if not isinstance(error, EvalError):  # Ctrl-C: the workers would play on.
                    self.close()
                raise
        return result

    def start(self, agent: Callable[[], Agent], group: Group, job: Job) -> PendingScore:
        """The job's `clips` is what training is seen to do; None where there is no training to listen to."""
        return PendingScore(self._opened(agent), self.settings, agent, group, self._with_experience(job))

    def advance(self, evaluation: PendingScore, on_progress: OnProgress | None) -> EvalResult | None:
        result = evaluation.advance(on_progress)
        self._tried_clipping |= evaluation.tried_clipping
        self._noise = Noise.BY_EPISODE if evaluation.noise is Noise.BY_EPISODE else Noise.BY_ROUND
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

    def _with_experience(self, job: Job) -> Job:
        clips = job.clips if self.settings.clip_actions is None else self.settings.clip_actions
        return replace(job, noise=self._noise, clips=False if clips is None and self._tried_clipping else clips)

    def _would_gain_from_workers(self, evaluation: PendingScore, result: EvalResult) -> bool:
        seen, settings = evaluation.setup, self.settings
        if result.metrics.get("duration_s", 0) < SLOW_S or settings.workers or not self._suite.owned or seen is None:
            return False
        divisible = settings.total_episodes > (
            1 if evaluation.replayable and self._noise is Noise.BY_EPISODE else seen.rows
        )
        return divisible and usable_cores() > evaluation.ranks

    def _opened(self, agent: Callable[[], Agent] | None) -> Runner:
        if self._runner is None:
            known = None
            with suppress(EvalError):  # The evaluation reports it, and on every rank.
                known = agent() if agent and depends_on_policy(self.settings) else None
            with ExitStack() as stack:
                self._runner = open_runner(self._suite, self.settings, known, stack)
                stack.callback(self._runner.close)
                # Also when a spawned rank exits on an error: it would wait for its workers forever.
                self._release = Finalize(self, stack.pop_all().close, exitpriority=100)
        return self._runner
