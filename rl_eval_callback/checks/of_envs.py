"""Runs the checks that need only the envs."""

from dataclasses import dataclass

from rl_eval_callback.checks import env_statistics, same_task, starts
from rl_eval_callback.envs.batch import LocalEnvs
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.starts.evidence import GeneratorStates, Meddling
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks
from rl_eval_callback.rollout.providers import LocalProvider, Request
from rl_eval_callback.support.foreign import Env


def checked_provider(source: EnvSource) -> LocalProvider:
    """A provider of envs in this process, which runs these checks on them."""
    return LocalProvider(source, _EnvChecks(source))


@dataclass(frozen=True)
class _EnvChecks:
    """Implements `EnvChecks`."""

    source: EnvSource

    def before_play(self, env: Env, task: Task, request: Request, is_installed: bool, checks: Checks) -> None:
        normalizer = request.normalizer
        if checks.wants("env_statistics"):
            checks.report(env_statistics.normalized_twice(env, normalizer))
        checks.report(env_statistics.known_normalizers(env, normalizer, is_installed))
        checks.report(same_task.other_task(task, request.training.tasks, normalizer is not None, self.source.settings))

    def after_first_reset(self, envs: LocalEnvs, checks: Checks) -> None:
        if checks.wants("row_tasks"):
            checks.report(same_task.unequal_row_tasks(envs, self.source.settings.num_episodes))

    def after_first_play(self, env: Env, checks: Checks) -> None:
        checks.report(env_statistics.learning_wrapper(env, self.source) if checks.wants("env_statistics") else None)

    def rows_in_step(self, checks: Checks) -> None:
        checks.report(starts.ROWS_IN_STEP)

    def copies(self, evidence: Meddling, checks: Checks) -> None:
        checks.report(starts.copies_share_a_world(evidence))

    def rows(self, evidence: Meddling, checks: Checks) -> None:
        checks.report(starts.rows_share_a_world(evidence))

    def generators(self, used: GeneratorStates, new: GeneratorStates, other: GeneratorStates, checks: Checks) -> None:
        checks.report(starts.unseeded_steps(used, new, other))
