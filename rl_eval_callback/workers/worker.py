"""A worker that plays with its own copy of the policy, the same for local processes and Ray actors."""

from dataclasses import replace

from rl_eval_callback.libraries import has_single_use_simulator
from rl_eval_callback.rollout.observers import OnProgress
from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.workers import blueprint
from rl_eval_callback.workers.in_process import InProcess


class Worker:
    def __init__(self) -> None:
        self._plans = b""
        self._runner: InProcess | None = None

    def run(self, plans: bytes | None, payload: bytes, job: Job, on_progress: OnProgress) -> Outcome | Failure:
        """`plans` is None while they stay the same."""
        try:
            if plans is not None:
                self.close()
                self._plans, self._runner = plans, None
            self._runner = self._runner or InProcess(Suite(blueprint.load(self._plans)))
            return self._runner.submit(payload, job).result(on_progress)
        except Exception as error:
            # A simulator that allows one env in a process may hang when the next is built.
            return replace(Failure.of(error), needs_new_process=has_single_use_simulator())

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
