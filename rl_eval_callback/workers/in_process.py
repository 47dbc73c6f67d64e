"""Play in this process, when the result is asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite, SuitePlayer
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.snapshot import opened


@dataclass(frozen=True)
class Deferred:
    """Implements `Pending`."""

    play: Callable[[OnProgress | None], Outcome]

    def done(self) -> bool:
        return True

    def result(self, on_progress: OnProgress | None) -> Outcome:
        return self.play(on_progress)


class InProcess:
    """Implements `Runner`."""

    def __init__(self, suite: Suite) -> None:
        self._player = SuitePlayer(suite)

    def take(self, subject: Subject) -> Payload:
        return subject

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Deferred:
        def play(on_progress: OnProgress | None) -> Outcome:
            if isinstance(payload, Subject):
                return self._player.play(payload, job, on_step, on_progress)
            with opened(payload) as subject:
                if on_progress is not None:  # Unpickling has done its imports, so silence counts from here.
                    on_progress(0, 0)
                return self._player.play(subject, job, on_step, on_progress)

        return Deferred(play)

    def close(self) -> None:
        self._player.close()
