"""Choose who plays, from the settings and from where the policy is."""

from contextlib import ExitStack
from functools import partial

import torch

from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.support.foreign import is_a
from rl_eval_callback.workers import pickling, ray_actors
from rl_eval_callback.workers.blueprint import blueprint_of
from rl_eval_callback.workers.channel import Channel
from rl_eval_callback.workers.configuration import EnvConfiguration
from rl_eval_callback.workers.host import refuse_workers_of_workers
from rl_eval_callback.workers.in_process import InProcess, WithEnvWorkers
from rl_eval_callback.workers.local import LocalChannel
from rl_eval_callback.workers.pool import Pool
from rl_eval_callback.workers.protocol import Runner
from rl_eval_callback.workers.snapshot import pruned_pickle

# By name, so that a worker can choose what it imports first.
_POLICY_HOST = "rl_eval_callback.workers.policy_host:PolicyHost"
_ENV_HOST = "rl_eval_callback.workers.env_host:EnvHost"


def depends_on_policy(settings: Settings) -> bool:
    """Otherwise the workers can be started at once."""
    return bool(settings.workers) and settings.policy_in_workers is None and torch.accelerator.is_available()


def open_runner(
    suite: Suite, settings: Settings, configuration: EnvConfiguration, agent: Agent | None, stack: ExitStack
) -> Runner:
    """Close it before the stack."""
    if not settings.workers:
        return InProcess(suite)
    refuse_workers_of_workers()
    copies_policy = settings.policy_in_workers
    if copies_policy is None:  # Each copy on an accelerator would cost a context of its own.
        copies_policy = agent is None or not agent.is_on_accelerator
    host = _POLICY_HOST if copies_policy else _ENV_HOST

    def blueprint() -> bytes:
        # A factory may be a method of the module, which also holds its Trainer and its replay buffer.
        holds_module = any(is_a(each, "LightningModule") for each in configuration.reach.modules)
        dumps = partial(pruned_pickle, reach=configuration.reach) if holds_module else pickling.dumps
        return blueprint_of(suite.sources, configuration.current(), dumps)

    def connect() -> Channel:
        return ray_actors.RayChannel(host) if settings.backend == "ray" else LocalChannel(host, copies_policy)

    if settings.backend == "ray":
        blueprint()  # What cannot be sent is refused before Ray starts.
        stack.enter_context(ray_actors.connected())
    return Pool(blueprint, settings, connect) if copies_policy else WithEnvWorkers(suite, settings, blueprint, connect)
