"""Play in this process, when the result is asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from rl_eval_callback.checks.of_envs import checked_provider
from rl_eval_callback.checks.of_policies import AllPolicyChecks
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import ProviderOf, Suite, SuitePlayer
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.channel import Channel
from rl_eval_callback.workers.env_workers import EnvWorkers
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.remote_envs import RemoteProvider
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

    plays_meanwhile = False

    def __init__(self, suite: Suite, provider_of: ProviderOf = lambda name, source: checked_provider(source)) -> None:
        self._player = SuitePlayer(suite, provider_of, AllPolicyChecks())

    def take(self, agent: Agent) -> Payload:
        return agent

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Deferred:
        def play(on_progress: OnProgress | None) -> Outcome:
            if isinstance(payload, Agent):
                return self._player.play(payload, job, on_step, on_progress)
            self._player.start_simulator(job)
            with opened(payload) as agent:
                if on_progress is not None:  # Unpickling has done its imports, so silence counts from here.
                    on_progress(0, 0)
                return self._player.play(agent, job, on_step, on_progress)

        return Deferred(play)

    def reconfigure(self) -> None:
        self._player.close()

    def close(self) -> None:
        self._player.close()


class WithEnvWorkers(InProcess):
    """The policy plays in this process, on envs that live in workers."""

    def __init__(
        self, suite: Suite, settings: Settings, blueprint: Callable[[], bytes], connect: Callable[[], Channel]
    ) -> None:
        self._blueprint, self._pool = blueprint, EnvWorkers(blueprint(), settings, connect)
        super().__init__(suite, lambda name, source: RemoteProvider(self._pool, name))

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Deferred:
        self._pool.deaths = 0
        return super().submit(payload, job, on_step)

    def reconfigure(self) -> None:
        self._pool.load(self._blueprint())

    def close(self) -> None:
        self._pool.close()
