"""The three ways to start episode `i`: by the seed, by building, and by walking the env's own sequence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rl_eval_callback.envs.replay import EnvCopy
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts.facts import Facts, Starts
from rl_eval_callback.envs.starts.sequence import OwnSequence
from rl_eval_callback.support.trees import Tree

_SLOW_BUILD_S = 0.05


class Started(NamedTuple):
    """An env that has just been reset for an episode."""

    copy: EnvCopy
    observation: Tree
    info: object


class Strategy(ABC):
    """Brings a slot's env to a start. Number `n` is episode `n` of a single env, or round `n` of a batched one."""

    def __init__(self, slots: Slots, facts: Facts) -> None:
        self.slots, self.facts = slots, facts

    @abstractmethod
    def start(self, slot: int, number: int) -> Started | None:
        """Reset an env for this start. Gives None if a used env failed to start as a new one does."""

    def _reset(self, copy: EnvCopy, number: int) -> Started:
        return Started(copy, *copy.reset(self.slots.seed_of(number)))

    def _without_leftovers(self, started: Started, number: int, build: Callable[[], EnvCopy]) -> Started:
        """This start, or the same on the env that `build` gives, if earlier episodes may have left something."""
        leftovers, as_new = self.slots.leftovers, started.copy.as_new
        if not (leftovers and as_new and started.copy.is_stepped and (found := leftovers.found_since(as_new))):
            return started
        started = self._reset(build(), number)
        assert started.copy.as_new is not None
        lasting = leftovers.learn(found, as_new, started.copy.as_new)
        if lasting and self.slots.build_s > _SLOW_BUILD_S:
            name = min(str(path[1]) for path in lasting)
            self.slots.checks.note(
                f"The env is built again for later episodes, which is slow, since its `{name}` keeps what an episode "
                "has left. Clear that in `reset`, or keep it in an object that all envs share."
            )
        return started


class BySeed(Strategy):
    """Reset the env that the slot holds, and replace it if its attributes are then not a new env's."""

    def __init__(self, slots: Slots, facts: Facts, admit: Callable[[int, int], bool]) -> None:
        """`admit(slot, seed)` decides whether that slot's env may play the episode with that seed."""
        super().__init__(slots, facts)
        self._admit = admit

    def start(self, slot: int, number: int) -> Started:
        slots, seed = self.slots, self.slots.seed_of(number)
        if slots.copies[slot] is not None and self._admit(slot, seed):
            started = self._reset(slots.make_ready(slot), number)
            return self._without_leftovers(started, number, lambda: slots.renew(slot, seed))
        serves_all_rounds = slots.is_batch and self.facts.starts is Starts.RESET_SEED
        return self._reset(slots.renew(slot, slots.seed if serves_all_rounds else seed), number)


class ByBuilding(Strategy):
    """Give each episode a new env. That is slow, and right however the env wears."""

    def start(self, slot: int, number: int) -> Started:
        slots, seed, held = self.slots, self.slots.seed_of(number), self.slots.copies[slot]
        seed_matters = slots.source.takes("seed") and (self.facts.starts is Starts.FACTORY_SEED or not slots.is_batch)
        is_new = held is not None and not held.resets and (held.built_with == seed or not seed_matters)
        return self._reset(slots.make_ready(slot) if is_new else slots.renew(slot, seed), number)


class BySequence(Strategy):
    """Start as a new env's reset number `n + 1` does. A used env jumps there or walks on, if the facts allow."""

    def __init__(self, slots: Slots, facts: Facts, sequence: OwnSequence, needs_new_env: Callable[[], bool]) -> None:
        super().__init__(slots, facts)
        self._sequence, self._needs_new_env = sequence, needs_new_env

    def start(self, slot: int, number: int) -> Started | None:
        sequence, slots = self._sequence, self.slots
        position = sequence.position_of(slot, number)
        started = self._start_at(slot, number, position)
        return started and self._without_leftovers(
            started, number, lambda: sequence.walk(slots.renew(slot, slots.seed), slot, position)
        )

    def _start_at(self, slot: int, number: int, position: int) -> Started | None:
        sequence, slots = self._sequence, self.slots
        may_be_used = not self.facts.wears and not self._needs_new_env()
        if may_be_used and sequence.jumps(self.facts):
            with suppress(Exception):  # The env may fail in a state that we have pieced together.
                return self._if_as_new(self._reset(sequence.jump(slot, position), number), slot, position)
            return None
        if may_be_used and sequence.can_walk_on(slot, position):
            used = sequence.walk(slots.make_ready(slot), slot, position)
            return self._if_as_new(self._reset(used, number), slot, position)
        return self._reset(sequence.walk(slots.make_unused(slot), slot, position), number)

    def _if_as_new(self, started: Started, slot: int, position: int) -> Started | None:
        return started if self._sequence.is_as_new(slot, position, *started) else None
