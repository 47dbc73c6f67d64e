"""Play in this process, when the result is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rl_eval_callback.checks.of_envs import checked_provider
from rl_eval_callback.checks.of_policies import AllPolicyChecks
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.rollout.observers import OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.rollout.providers import EnvProvider
from rl_eval_callback.rollout.suite import Suite, SuitePlayer
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.channel import Channel, close_all
from rl_eval_callback.workers.configuration import EnvConfiguration
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.remote_envs import RemoteProvider
from rl_eval_callback.workers.snapshot import opened
from rl_eval_callback.workers.supervisor import Supervisor
from rl_eval_callback.workers.watched import Change


@dataclass(frozen=True)
class Deferred:
    """Implements `Pending`."""

    play: Callable[[OnProgress | None], Outcome]

    def done(self) -> bool:
        return True

    def result(self, on_progress: OnProgress | None) -> Outcome:
        return self.play(on_progress)


class InProcess:
    """Plays the policy here, wherever the providers have their envs."""

    plays_meanwhile = False

    def __init__(self, suite: Suite, providers: Mapping[str | None, EnvProvider]) -> None:
        self._player = SuitePlayer(suite, lambda name, source: providers[name], AllPolicyChecks())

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

    def close(self) -> None:
        self._player.close()


class WithoutWorkers(InProcess):
    """Implements `Runner`. The envs are in this process too."""

    def __init__(self, suite: Suite, configuration: EnvConfiguration) -> None:
        self._sources, self._configuration = suite.sources, configuration
        self._providers = {name: checked_provider(source) for name, source in suite.sources.items()}
        super().__init__(suite, self._providers)

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Deferred:
        deferred = super().submit(payload, job, on_step)

        def play(on_progress: OnProgress | None) -> Outcome:
            self._follow_settings()
            try:
                return deferred.result(on_progress)
            finally:
                self._configuration.note_own_changes()

        return Deferred(play)

    def _follow_settings(self) -> None:
        if (change := self._configuration.update()) is not Change.NONE:
            for name, provider in self._providers.items():
                provider.outdate(self._sources[name], is_certain=change is Change.CERTAIN)


class WithEnvWorkers(InProcess):
    """Implements `Runner`. The policy plays in this process, on envs that live in workers."""

    def __init__(
        self, suite: Suite, settings: Settings, blueprint: Callable[[], bytes], connect: Callable[[], Channel]
    ) -> None:
        self._blueprint, self._supervisor = blueprint, Supervisor(settings.workers, connect, settings.worker_timeout)
        self._supervisor.start()
        super().__init__(suite, {name: RemoteProvider(self._supervisor, name) for name in suite.sources})

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Deferred:
        self._supervisor.begin_evaluation(self._blueprint())
        return super().submit(payload, job, on_step)

    def close(self) -> None:
        close_all(self._supervisor.release())
