"""The starts of an env that resets alone change: it has a list, a counter or a generator of its own.

Start `n` is what a new env's reset number `n + 1` gives. Building an env and resetting it that often is always right,
but slow. So one new env is walked through the sequence, and a bookmark is taken before each reset. A used env may jump
to a bookmark, or walk on, for as long as it then starts as the new one did.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from rl_eval_callback.envs.description import StateHistory, counters_of, generator_at, generators_of, has_state
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.replay import EnvCopy
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts.facts import Facts
from rl_eval_callback.support import trees
from rl_eval_callback.support.entries import Entries, Path
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import copy_state, generator_state
from rl_eval_callback.support.trees import Tree


class Bookmark:
    """An env's generators, and the numbers in the attributes of its layers."""

    def __init__(self, env: Env) -> None:
        self._numbers = {
            (depth, name): value
            for depth, layer in enumerate(layers(env))
            for name, value in vars(layer).items()
            if type(value) in (bool, int, float)
        }
        self._generators = deepcopy(generators_of(env))

    def differences(self, other: "Bookmark") -> set[tuple[int, str]]:
        return {place for place, value in self._numbers.items() if value != other._numbers.get(place)}

    def open_in(self, env: Env, moving: set[tuple[int, str]]) -> None:
        attributes: dict[Any, Any] = {depth: vars(layer) for depth, layer in enumerate(layers(env))}
        for depth, name in moving & self._numbers.keys():
            attributes[depth][name] = self._numbers[depth, name]
        for path, generator in self._generators.items():
            own = generator_at(env, path)
            if type(own) is type(generator):
                copy_state(generator, own)  # In place, since others may hold it too.
            elif own is None and len(path) == 2 and path[0] in attributes:  # It has yet to make its own.
                attributes[path[0]][path[1]] = deepcopy(generator)


class Start(NamedTuple):
    """One reset of a new env."""

    before: Bookmark
    identity: tuple[int, int]
    """Digests of its observation and its info."""
    counters: dict[Path, float]


@dataclass(eq=False)
class Walk:
    """The sequence that some slots share."""

    numbers: list[int]
    """The start numbers that fall on those slots."""
    skipped: int
    """How many starts a held-out evaluation passes over. They borrow the seeds of the others."""
    starts: list[Start] = field(default_factory=list)
    states: list[Entries] = field(default_factory=list)
    """For each start, the values after it of all that resets have been seen to change."""
    moving: set[tuple[int, str]] = field(default_factory=set)
    """The numbers that move from one reset to the next. A flag that only the first reset sets is not among them."""
    can_be_verified: bool = True
    """Whether a wrong jump would show. It might not if resets change something that we cannot read."""

    def __post_init__(self) -> None:
        self.positions = {number: self.skipped + position for position, number in enumerate(self.numbers)}

    def number_at(self, position: int) -> int:
        return self.numbers[position % len(self.numbers)]


class OwnSequence:
    """A survey of the starts, and the ways to bring a slot's env to just before one of them."""

    def __init__(self, slots: Slots, facts: Facts) -> None:
        self._slots, self._facts = slots, facts
        self._compares_info = facts.info_repeats and not slots.is_batch
        self._walks: dict[int, Walk] = {}
        for group in self._group_slots_by_start():
            self._walks |= dict.fromkeys(group, self._survey(group))
        self._can_be_verified = all(walk.can_be_verified for walk in self._walks.values())

    def position_of(self, slot: int, number: int) -> int:
        """How many resets come before that start."""
        return self._walks[slot].positions[number]

    def jumps(self, facts: Facts) -> bool:
        return not (facts.wears or facts.hides_its_place or self._slots.is_batch) and self._can_be_verified

    def jump(self, slot: int, position: int) -> EnvCopy:
        used, walk = self._slots.make_ready(slot), self._walks[slot]
        walk.starts[position].before.open_in(used.adapter.env, walk.moving)
        used.resets = len(walk.starts)  # It can no longer walk to any start.
        return used

    def can_walk_on(self, slot: int, position: int) -> bool:
        held = self._slots.copies[slot]
        return held is not None and 0 < held.resets <= position < len(self._walks[slot].starts)

    def walk(self, copy: EnvCopy, slot: int, position: int) -> EnvCopy:
        while copy.resets < position:
            copy.reset(self._slots.seed_of(self._walks[slot].number_at(copy.resets)))
        return copy

    def is_as_new(self, slot: int, position: int, used: EnvCopy, observation: Tree, info: object) -> bool:
        """Whether a used env that has just been reset is in the state that the new one had at this position."""
        walk, env = self._walks[slot], used.adapter.env
        found = self._identity(observation, info), counters_of(env)
        return found == walk.starts[position][1:] and has_state(env, walk.states[position])

    def most_played_like(self, slot: int) -> int:
        """The slot that has played most, among those that share this slot's sequence."""
        held = enumerate(self._slots.copies)
        return max((each.plays, at) for at, each in held if each and self._walks[at] is self._walks[slot])[1]

    def seen_before(self) -> tuple[int, int]:
        """How many held-out starts repeat a usual one, and how many held-out starts there are."""
        walks = dict.fromkeys(self._walks.values())
        usual = {start.identity for walk in walks for start in walk.starts[: walk.skipped]}
        played = [start.identity in usual for walk in walks for start in walk.starts[walk.skipped :]]
        return sum(played), len(played)

    def _identity(self, observation: Tree, info: object) -> tuple[int, int]:
        return trees.digest(observation), trees.digest(info) if self._compares_info else 0

    def _group_slots_by_start(self) -> list[list[int]]:
        """Group the slots by their first start. A vector env's rows may differ in task or seed, and so in sequence."""
        slots = self._slots
        if not slots.source.split:
            return [list(range(len(slots.copies)))]
        groups: dict[object, list[int]] = {}
        for slot in range(len(slots.copies)):
            start = (new := slots.make_unused(slot)).start(slots.seed)
            generators = (generator_at(new.adapter.env, path) for path in self._facts.drawn_from)
            groups.setdefault((start, *(each and generator_state(each) for each in generators)), []).append(slot)
        return list(groups.values())

    def _survey(self, group: list[int]) -> Walk:
        slots = self._slots
        numbers = [number for number in range(slots.start_count) if number % len(slots.copies) in group]
        walk = Walk(numbers, skipped=len(numbers) if slots.held_out_resets else 0)
        may_jump = not self._facts.wears and not slots.is_batch
        if not numbers or not (may_jump or walk.skipped or len(numbers) > len(group)):
            return walk
        other = slots.held()[0].adapter.env
        walker = slots.renew(group[0], slots.seed)
        env = walker.adapter.env
        history = StateHistory(env)
        for position in range(walk.skipped + len(numbers)):
            before = Bookmark(env)
            identity = self._identity(*walker.reset(slots.seed_of(walk.number_at(position))))
            walk.starts.append(Start(before, identity, counters_of(env)))
            history.read()
        history.forget_what_is_shared_with(other)
        walk.states, walk.can_be_verified = history.moving_states(), not history.hides_a_turn()
        later = [start.before for start in walk.starts[1:]]
        for _ in range(2 if may_jump else 0):
            later.append(Bookmark(env))
            walker.reset(slots.seed)
        walk.moving = {place for one, other in pairwise(later) for place in one.differences(other)}
        return walk
