"""Choose who plays, from the settings and from where the policy is."""

import torch

from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers import blueprint
from rl_eval_callback.workers.configuration import EnvConfiguration
from rl_eval_callback.workers.in_process import InProcess
from rl_eval_callback.workers.process import refuse_workers_of_workers
from rl_eval_callback.workers.protocol import Runner


def depends_on_policy(settings: Settings) -> bool:
    """Otherwise the workers can be started at once."""
    return bool(settings.workers) and settings.policy_in_workers is None and torch.accelerator.is_available()


def open_runner(suite: Suite, settings: Settings, configuration: EnvConfiguration, subject: Subject | None) -> Runner:
    if not settings.workers:
        return InProcess(suite)
    refuse_workers_of_workers()

    def plans() -> bytes:
        return blueprint.dump(suite.sources, configuration.current())

    copies_policy = settings.policy_in_workers
    if copies_policy is None:  # Each copy on an accelerator would cost a context of its own.
        copies_policy = subject is None or not subject.is_on_accelerator
    if settings.backend == "ray":
        from rl_eval_callback.workers.ray_actors import on_ray

        return on_ray(suite, settings, plans, copies_policy)
    from rl_eval_callback.workers.env_workers import LocalChannel
    from rl_eval_callback.workers.in_process import WithEnvWorkers
    from rl_eval_callback.workers.local import LocalLink
    from rl_eval_callback.workers.pool import Pool

    return Pool(plans, settings, LocalLink) if copies_policy else WithEnvWorkers(suite, settings, plans, LocalChannel)
