"""Keeps one task's envs between evaluations, and makes them ready for each."""

import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from rl_eval_callback.envs.batch import EnvBatch, LocalEnvs
from rl_eval_callback.envs.layers import is_single_use
from rl_eval_callback.envs.opening import IS_TRAININGS, open_envs
from rl_eval_callback.envs.slots import Prepare
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.starts.evidence import Judge
from rl_eval_callback.envs.starts.inputs import Inputs
from rl_eval_callback.envs.starts.witness import Witness
from rl_eval_callback.envs.task import Task, Training
from rl_eval_callback.errors import Checks, blamed_on
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import kept_generators


class Request(NamedTuple):
    """What one evaluation asks of the envs."""

    normalizer: Normalizer | None
    training: Training
    info_keys: list[str]
    """The keys of `info` that are read at every step."""
    first_episode: int
    number: int
    """The job's number, which is the same for all tries at it."""
    in_rounds: bool = False
    """Whether the policy's rows share their noise."""


class Ready(NamedTuple):
    """Envs that can be played."""

    envs: EnvBatch
    task: Task
    normalizes: bool
    """Whether the envs' own wrapper now applies the normalizer's statistics."""


class EnvProvider(Protocol):
    """Owns the envs of a `Player`: in this process, in workers, or shared with other tasks."""

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        """Make the envs ready until the stack closes. Raises `StartOver` if they have to be built in another way."""

    def finish(self, steps: int, checks: Checks) -> None:
        """Audit the envs after `steps` scored steps. Raises `StartOver` if using them has changed them."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """Close the envs after an error, when they may be unusable."""


class EnvChecks(Judge, Protocol):
    """The checks of one task's envs."""

    def before_play(self, env: Env, task: Task, request: Request, is_installed: bool, checks: Checks) -> None:
        """Check the env. `is_installed` is whether its own wrapper applies the normalizer's statistics."""

    def after_first_reset(self, envs: LocalEnvs, checks: Checks) -> None: ...

    def after_first_play(self, env: Env, checks: Checks) -> None: ...


class LocalProvider:
    """The `EnvProvider` of envs in this process."""

    def __init__(self, source: EnvSource, env_checks: EnvChecks) -> None:
        self._source, self._env_checks = source, env_checks
        self._changes: dict[str, Any] = {}
        """The changes to the source that the envs have asked for."""
        self._envs: LocalEnvs | None = None
        self._witness: Witness | None = None
        self._task: Task | None = None
        self._unfollowed: str | None = None
        """What has changed, although the envs cannot be built again."""
        self._examined_for: int | None = None
        self._is_checked = self.has_started = False

    def build(self, checks: Checks, off_limits: frozenset[int] = frozenset()) -> LocalEnvs:
        if self._envs is None:
            source, inputs = replace(self._source, off_limits=off_limits, **self._changes), Inputs()
            started = time.perf_counter()
            with inputs.noted():
                env = source.build(source.settings.seed)
            if source.is_trainings(env):
                checks.fail("separate_env", IS_TRAININGS, always_refuses=True)
            self._witness = Witness(source, env, inputs, time.perf_counter() - started) if source.owned else None
            self._envs, self.has_started = open_envs(env, source), True
        return self._envs

    def outdate(self, source: EnvSource, is_certain: bool) -> None:
        """Take note that a value which the envs' code names has changed. `source` builds them as they should now be."""
        self._source, witness = source, self._witness
        if witness is not None and (is_certain or witness.env_holds_module):
            self._close_stale("a value that its code names")
        elif witness is not None:
            witness.source = replace(source, off_limits=witness.source.off_limits, **self._changes)
            witness.is_suspect = True

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        if self._envs is not None and (changes := self._envs.starter.slots.changes_asked_for) is not None:
            self._changes |= changes
            self.close()
        if request.number != self._examined_for:  # Once, or an env that writes to what it reads would never settle.
            self._examined_for = request.number
            self._examine(request, checks)
        self._opened_at = time.perf_counter()
        envs, is_new = self.build(checks, request.training.cores), self._task is None
        envs.choose_rows(request.in_rounds)
        task = self._task = self._task or evaluation_task(envs.env, self._source)
        install = _probe_installing(request.normalizer, envs.env)
        self._env_checks.before_play(envs.env, task, request, install is not None, checks)
        first = request.first_episode if envs.independent else 0
        # An env may read its files only at its first reset.
        noted = self._witness.inputs.noted() if is_new and self._witness else nullcontext()
        with noted, blamed_on("The env's first reset"):
            stack.enter_context(envs.ready(install or _as_it_is, checks, self._env_checks, request.info_keys, first))
        if is_new:
            self._env_checks.after_first_reset(envs, checks)
        return Ready(envs, task, install is not None)

    def finish(self, steps: int, checks: Checks) -> None:
        envs = self._envs
        assert envs is not None
        if not self._is_checked:
            self._env_checks.after_first_play(envs.env, checks)
        self._is_checked = True
        envs.starter.finish(steps // (1 if envs.independent else envs.rows))
        if self._witness is not None:
            self._witness.after_evaluation(time.perf_counter() - self._opened_at)

    def close(self) -> None:
        envs, self._envs, self._witness, self._task, self._unfollowed = self._envs, None, None, None, None
        self._is_checked = False
        if envs is not None:
            with kept_generators():
                envs.close()

    def abandon(self) -> None:
        with suppress(Exception):
            self.close()

    def _examine(self, request: Request, checks: Checks) -> None:
        """Close the kept envs if they are stale."""
        if self._envs is not None and self._witness is not None and self._task is not None:
            install = _probe_installing(request.normalizer, self._envs.env) or _as_it_is
            if (changed := self._witness.examine(self._envs, install, checks)) is not None:
                self._close_stale(changed)
        if self._unfollowed is not None:
            checks.note(
                f"The env's simulator allows one env in a process, so it is not built again, although "
                f"{self._unfollowed} has changed. What it read as it was built stays as it was. To score the change, "
                "start a new process, as a new `Evaluator` with `num_workers=1` does."
            )

    def _close_stale(self, changed: str) -> None:
        if self._envs is not None and is_single_use(self._envs.env):
            self._unfollowed = changed
        else:
            self.close()


def _probe_installing(normalizer: Normalizer | None, env: Env) -> Prepare | None:
    """Try to install the normalizer's statistics in the env. Gives the function that does so, if that works."""
    with ExitStack() as trial:
        return normalizer.install if normalizer is not None and normalizer.install(env, trial) else None


def _as_it_is(env: Env, stack: ExitStack) -> None:
    """A `Prepare` that does nothing."""


def evaluation_task(env: Env, source: EnvSource) -> Task:
    task = Task.of(env)
    factory = source.factory.func if isinstance(source.factory, partial) else source.factory
    if task.chosen is None and not isinstance(factory, type):
        return task
    given = {*source.settings.env_kwargs, *getattr(source.factory, "keywords", {})}
    if isinstance(source.factory, partial) and source.factory.args:
        return task
    return replace(task, chosen=frozenset(given) | (task.chosen or frozenset()))
