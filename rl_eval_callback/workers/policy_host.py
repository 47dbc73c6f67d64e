"""A worker that plays whole episodes, with its own copy of the policy."""

from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.support.libraries import has_single_use_simulator
from rl_eval_callback.workers.blueprint import Sources
from rl_eval_callback.workers.host import Host
from rl_eval_callback.workers.in_process import InProcess


class PolicyHost(Host):
    _runner: InProcess | None = None

    def use(self, sources: Sources) -> None:
        self._runner = InProcess(Suite(sources))

    def play(self, snapshot: bytes, job: Job) -> Outcome:
        assert self._runner is not None
        return self._runner.submit(snapshot, job).result(self.heartbeat)

    def can_build_again(self) -> bool:
        """A simulator that allows one env in a process may hang when the next is built."""
        return not has_single_use_simulator()

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
