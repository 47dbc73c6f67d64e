"""A worker that plays whole episodes, with its own copy of the policy."""

from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.workers.blueprint import Sources
from rl_eval_callback.workers.host import Host
from rl_eval_callback.workers.in_process import InProcess


class PolicyHost(Host):
    def use(self, sources: Sources) -> None:
        self._runner = InProcess(Suite(sources), self.providers)

    def play(self, snapshot: bytes, job: Job) -> Outcome:
        return self._runner.submit(snapshot, job).result(self.heartbeat)
