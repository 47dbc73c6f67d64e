"""Choose who plays, from the settings and from where the policy is."""

from contextlib import ExitStack
from functools import partial

import torch

from rl_eval_callback.envs.starts.inputs import environment
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.support.foreign import is_a
from rl_eval_callback.workers import pickling, ray_actors
from rl_eval_callback.workers.blueprint import Blueprint
from rl_eval_callback.workers.channel import Channel
from rl_eval_callback.workers.configuration import EnvConfiguration
from rl_eval_callback.workers.in_process import WithEnvWorkers, WithoutWorkers
from rl_eval_callback.workers.local import LocalChannel
from rl_eval_callback.workers.pool import Pool
from rl_eval_callback.workers.protocol import Runner
from rl_eval_callback.workers.serving import refuse_workers_of_workers
from rl_eval_callback.workers.snapshot import pruned_pickle
from rl_eval_callback.workers.watched import Change

# By name, so that a worker can choose what it imports first.
_POLICY_HOST = "rl_eval_callback.workers.policy_host:PolicyHost"
_ENV_HOST = "rl_eval_callback.workers.env_host:EnvHost"


def depends_on_policy(settings: Settings) -> bool:
    """Whether the kind of worker depends on the policy's device. Otherwise the workers can be started at once."""
    return bool(settings.workers) and settings.policy_in_workers is None and torch.accelerator.is_available()


def open_runner(suite: Suite, settings: Settings, agent: Agent | None, stack: ExitStack) -> Runner:
    """Start the runner that the settings ask for. Close it before the stack."""
    configuration = EnvConfiguration(each for each in suite.sources.values() if each.owned)
    if not settings.workers:
        return WithoutWorkers(suite, configuration)
    refuse_workers_of_workers()
    copies_policy = settings.policy_in_workers
    if copies_policy is None:  # Each copy on an accelerator would cost a context of its own.
        copies_policy = agent is None or not agent.is_on_accelerator
    host = _POLICY_HOST if copies_policy else _ENV_HOST
    blueprint = _CurrentBlueprint(suite, configuration)  # What cannot be sent is refused before any worker starts.

    def connect() -> Channel:
        return ray_actors.RayChannel(host) if settings.backend == "ray" else LocalChannel(host, copies_policy)

    if settings.backend == "ray":
        stack.enter_context(ray_actors.connected())
    return Pool(blueprint, settings, connect) if copies_policy else WithEnvWorkers(suite, settings, blueprint, connect)


class _CurrentBlueprint:
    """Gives the same bytes for as long as nothing has changed that a worker needs."""

    def __init__(self, suite: Suite, configuration: EnvConfiguration) -> None:
        self._sources, self._configuration = suite.sources, configuration
        self._environment, self._pickled = environment(), self._pickle()

    def __call__(self) -> bytes:
        if self._configuration.update() is not Change.NONE or self._environment != environment():
            self._pickled = b""  # It stays so after an error.
        if not self._pickled:
            self._environment, self._pickled = environment(), self._pickle()
        return self._pickled

    def _pickle(self) -> bytes:
        configuration = self._configuration
        # A factory may be a method of the module, which also holds its Trainer and its replay buffer.
        holds_module = any(is_a(each, "LightningModule") for each in configuration.reach.modules)
        dumps = partial(pruned_pickle, reach=configuration.reach) if holds_module else pickling.dumps
        parts = configuration.current(), configuration.watched_in_worker(), configuration.entries
        return Blueprint(self._sources, *parts).pickled(dumps)
