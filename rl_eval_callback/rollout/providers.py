"""Keeps one task's envs between evaluations, and makes them ready for each."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from rl_eval_callback.envs.batch import EnvBatch, LocalEnvs
from rl_eval_callback.envs.opening import open_envs
from rl_eval_callback.envs.source import EnvSource, Reopen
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
    """Those that are read at every step."""
    first_episode: int


class Ready(NamedTuple):
    """Envs that can be played."""

    envs: EnvBatch
    task: Task
    normalizes: bool
    """Whether the envs' own wrapper now applies the normalizer's statistics."""


class EnvProvider(Protocol):
    """Owns the envs of a `Player`: in this process, in workers, or shared with other tasks."""

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        """Until the stack closes."""

    def finish(self, steps: int, checks: Checks) -> None:
        """After so many steps have been scored. Raises `StartOver` if the envs turn out to have been worn."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """After an error, when the envs may be unusable."""


class EnvChecks(Protocol):
    """Looks at one task's envs, and reports to `checks`."""

    def before_play(self, env: Env, task: Task, request: Request, is_installed: bool, checks: Checks) -> None:
        """`is_installed` is whether the env's own wrapper applies the normalizer's statistics."""

    def after_first_reset(self, envs: LocalEnvs, checks: Checks) -> None: ...

    def after_first_play(self, env: Env, checks: Checks) -> None: ...


class LocalProvider:
    """Implements `EnvProvider`."""

    def __init__(self, source: EnvSource, env_checks: EnvChecks) -> None:
        self._source, self._env_checks = source, env_checks
        self._envs: LocalEnvs | None = None
        self._task: Task | None = None
        self._is_checked = self.has_started = False

    def build(self, checks: Checks, off_limits: frozenset[int] = frozenset()) -> LocalEnvs:
        self._envs = self._envs or open_envs(replace(self._source, off_limits=off_limits), checks)
        self.has_started = True
        return self._envs

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        while True:
            try:
                with ExitStack() as attempt:
                    ready = self._open(request, checks, attempt)
                    stack.enter_context(attempt.pop_all())
                    return ready
            except Reopen as reopen:
                self.close()
                self._source = reopen.source

    def finish(self, steps: int, checks: Checks) -> None:
        envs = self._envs
        assert envs is not None
        if not self._is_checked:
            self._env_checks.after_first_play(envs.env, checks)
        self._is_checked = True
        envs.copies.prove_reuse(steps // (1 if envs.independent else envs.rows))
        envs.copies.compare_held_out_starts()

    def close(self) -> None:
        envs, self._envs, self._task, self._is_checked = self._envs, None, None, False
        if envs is not None:
            with kept_generators():
                envs.close()

    def abandon(self) -> None:
        with suppress(Exception):
            self.close()

    def _open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        envs, normalizer, is_new = self.build(checks, request.training.cores), request.normalizer, self._task is None
        task = self._task = self._task or evaluation_task(envs.env, self._source)
        with ExitStack() as trial:
            is_installed = normalizer is not None and normalizer.install(envs.env, trial)
        self._env_checks.before_play(envs.env, task, request, is_installed, checks)
        install = normalizer.install if normalizer is not None and is_installed else lambda env, stack: None
        first = request.first_episode if envs.independent else 0
        with blamed_on("The env's first reset"):
            stack.enter_context(envs.ready(install, checks, request.info_keys, first))
        if is_new:
            self._env_checks.after_first_reset(envs, checks)
        return Ready(envs, task, is_installed)


def evaluation_task(env: Env, source: EnvSource) -> Task:
    task = Task.of(env)
    factory = source.factory.func if isinstance(source.factory, partial) else source.factory
    if task.chosen is None and not isinstance(factory, type):
        return task
    given = {*source.settings.env_kwargs, *getattr(source.factory, "keywords", {})}
    if isinstance(source.factory, partial) and source.factory.args:
        return task
    return replace(task, chosen=frozenset(given) | (task.chosen or frozenset()))
