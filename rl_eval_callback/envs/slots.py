"""The copies of an env that we hold: one in each slot, built when it is first needed."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_eval_callback.envs.adapter import Adapter, BatchAdapter
from rl_eval_callback.envs.leftovers import Leftovers
from rl_eval_callback.envs.replay import EnvCopy
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import Checks, EvalError, StartOver, quote
from rl_eval_callback.support.foreign import Env

Prepare = Callable[[Env, ExitStack], object]
"""A function that gets each env before it is played. What it puts on the stack is undone after the evaluation."""
Build = Callable[[int, int], Adapter]
"""A function that builds an env, given a slot and a seed."""

ONE_ENV_FOR_EACH_PROCESS = (
    "Give each env a process of its own: pass `num_envs=1`, with `num_workers=1` or more so that it is not training's."
)


class Slots:
    """Builds, holds and closes one task's envs. There is a slot for each single env, or one for a batched env.

    Start number `n` is episode `n` of a single env, or round `n` of a batched one.
    """

    def __init__(self, adapters: Sequence[Adapter | None], build: Build | None, source: EnvSource) -> None:
        """`adapters` holds None for each slot that has yet to be filled."""
        first = adapters[0]
        assert first is not None
        self.source, self.seed, self.rows = source, source.settings.seed, first.rows
        self.can_be_built_again, self.always_wears = first.can_be_built_again, first.wears
        self.stays_fresh = first.stays_fresh
        self._build = build if self.can_be_built_again else None
        self.can_build, self.is_batch = self._build is not None, isinstance(first, BatchAdapter)
        self.leftovers = Leftovers() if self.can_build and not self.is_batch else None
        self.copies = [None if each is None else self._hold(each, self.seed) for each in adapters]
        self.start_count = -(-source.settings.num_episodes // self.rows)
        self.held_out_resets = 0 if source.settings.held_out_from is None else self.start_count
        """How many starts of the env's own sequence a held-out evaluation skips: those of the usual one."""
        self.build_s = math.inf
        """The seconds that the quickest build took."""
        self.changes_asked_for: dict[str, bool] | None = None
        """The changes to the source that `reopen` has asked for. Whoever keeps the envs then closes them."""
        self.also_close: Callable[[], object] = lambda: None

    def seed_of(self, number: int) -> int:
        return self.seed + number % self.start_count * self.rows

    def held(self) -> list[EnvCopy]:
        return [copy for copy in self.copies if copy is not None]

    @contextmanager
    def in_use(self, prepare: Prepare, checks: Checks) -> Iterator[None]:
        self._prepare, self.checks = prepare, checks
        try:
            yield
        finally:
            for copy in self.held():
                copy.release()

    def make_ready(self, slot: int) -> EnvCopy:
        """Prepare the slot's env for this evaluation, building one if there is none."""
        copy = self.copies[slot]
        return self.renew(slot, self.seed) if copy is None else self._enter(copy)

    def make_unused(self, slot: int) -> EnvCopy:
        """Prepare an env in this slot that has never been reset, building one if need be."""
        copy = self.copies[slot]
        return self.make_ready(slot) if copy is None or not copy.resets else self.renew(slot, self.seed)

    def renew(self, slot: int, seed: int) -> EnvCopy:
        self._drop(slot)
        copy = self.copies[slot] = self._build_copy(slot, seed)
        return copy

    @contextmanager
    def build_spare(self, slot: int) -> Iterator[EnvCopy | None]:
        """Build one more env like that slot's, for a while. Gives None if `keep_envs=False` leaves no room."""
        if not self.source.settings.keep_envs and all(self.copies):
            if len(self.copies) == 1:
                yield None
                return
            self._drop(slot - 1)
        copy = self._build_copy(slot, self.seed + 1)
        try:
            yield copy
        finally:
            copy.release()
            self.source.close(copy.adapter.env)

    def reopen(self, reason: str, **changes: bool) -> NoReturn:
        """Start over on other envs, from a source with these changes."""
        self.changes_asked_for = changes
        raise StartOver(reason)

    def split_if_possible(self) -> None:
        """Start over with a vector env's sub-envs played one by one, if it is one and is not split yet."""
        is_vector = self.is_batch and isinstance(self.held()[0].adapter.core, SyncVectorEnv | AsyncVectorEnv)
        if is_vector and not self.source.must_split:
            self.reopen("The rows of the vector env walk through the same starts.", must_split=True, may_split=True)

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.also_close)
            for copy in self.held():
                stack.callback(self.source.close, copy.adapter.env)

    def _hold(self, adapter: Adapter, seed: int) -> EnvCopy:
        return EnvCopy(adapter, seed, self.source.reset_arguments, self.leftovers)

    def _enter(self, copy: EnvCopy) -> EnvCopy:
        if copy.patches is None:
            copy.patches, copy.heartbeat = ExitStack(), self.checks.heartbeat
            self._prepare(copy.adapter.env, copy.patches)
            copy.adapter.enter(copy.patches, self.checks)
        return copy

    def _drop(self, slot: int) -> None:
        old, self.copies[slot] = self.copies[slot], None
        if old is not None:
            old.release()
            self.source.close(old.adapter.env)

    def _build_copy(self, slot: int, seed: int) -> EnvCopy:
        assert self._build is not None
        started = time.perf_counter()
        try:
            adapter = self._build(slot, seed)
        except Exception as error:
            self._refuse_second_instance(self._build, slot, seed, error)
            raise
        self.build_s = min(self.build_s, time.perf_counter() - started)
        if any(adapter.core is copy.adapter.core for copy in self.copies[:2] if copy is not None):
            raise EvalError(
                "The env factory returned the same env twice. Build a new one in it, or pass the env itself."
            )
        return self._enter(self._hold(adapter, seed))

    def _refuse_second_instance(self, build: Build, slot: int, seed: int, error: Exception) -> None:
        """After a failed build, close our other envs and build again. If that works, explain the failure."""
        if not self.held():
            return
        self.close()
        self.copies = [None] * len(self.copies)
        with suppress(Exception):
            self.copies[slot] = self._hold(build(slot, seed), seed)
        if self.held():
            raise EvalError(
                f"The env cannot be built while another copy is open. {ONE_ENV_FOR_EACH_PROCESS} ({quote(error)})"
            ) from error
