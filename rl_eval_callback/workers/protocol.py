"""What an evaluation asks of whoever plays it."""

from typing import Protocol

from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome

Payload = Agent | bytes
"""The live agent, or a snapshot of it."""


class Pending(Protocol):
    """A job that has been submitted."""

    def done(self) -> bool: ...

    def result(self, on_progress: OnProgress | None) -> Outcome:
        """Waits. Raises `EvalError` if the job failed."""


class Runner(Protocol):
    """This process, or a pool of workers."""

    plays_meanwhile: bool
    """Whether a job runs without being waited for."""

    def take(self, agent: Agent) -> Payload:
        """What `submit` needs of the agent as it is now."""

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Pending:
        """Its envs follow the settings that their code names."""

    def close(self) -> None:
        """Ends promptly, whatever is being played."""
