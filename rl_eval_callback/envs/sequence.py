"""Envs that walk through starts of their own: a list, a counter or a generator that the constructor seeds.

Start `n` is what a new env's reset number `n + 1` gives. Building an env and resetting it that often is always right,
but slow. So one new env is walked through the sequence, and a bookmark is taken before each reset. A used env may jump
to a bookmark, or walk on, for as long as it then starts as the new one did.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.replay import EnvCopy, Recording, counters_of, generator_states, generators_of
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts import TwoStarts
from rl_eval_callback.errors import StartOver
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import copy_state, is_generator
from rl_eval_callback.support.trees import Tree


class Bookmark:
    """The numbers and the generators in the attributes of an env's layers."""

    def __init__(self, env: Env) -> None:
        self._layers = [
            {
                name: copy.deepcopy(each)
                for name, each in vars(layer).items()
                if type(each) in _NUMBERS or is_generator(each)
            }
            for layer in layers(env)
        ]
        self._generators = copy.deepcopy(generators_of(env))

    def differences(self, other: "Bookmark") -> set[tuple[int, str]]:
        """Each attribute by its layer's depth and its name. A generator always counts."""
        return {
            (depth, name)
            for depth, (ours, theirs) in enumerate(zip(self._layers, other._layers, strict=False))
            for name, value in ours.items()
            if is_generator(value) or value != theirs.get(name)
        }

    def open_in(self, env: Env, names: set[tuple[int, str]]) -> None:
        for depth, (layer, values) in enumerate(zip(layers(env), self._layers, strict=False)):
            for name, value in values.items():
                if (depth, name) not in names:
                    continue
                if not is_generator(value) or vars(layer).get(name) is None:
                    vars(layer)[name] = copy.deepcopy(value)
        for path, own in generators_of(env).items():
            if type(own) is type(self._generators.get(path)):
                copy_state(self._generators[path], own)  # In place, since others may hold it too.


_NUMBERS = (bool, int, float)


class Start(NamedTuple):
    """One reset of a new env."""

    before: Bookmark
    observation: int
    info: int
    state: list[Any]
    """Its counters and its own generators afterwards."""


@dataclass(eq=False)
class Walk:
    """The sequence that some slots share."""

    numbers: list[int]
    """The start numbers that fall on those slots."""
    skipped: int
    """How many starts a held-out evaluation passes over. They borrow the seeds of the others."""
    starts: list[Start] = field(default_factory=list)
    moving: set[tuple[int, str]] = field(default_factory=set)
    """The attributes that move from one reset to the next. A flag that only the first reset sets is not among them."""

    def __post_init__(self) -> None:
        self.positions = {number: self.skipped + position for position, number in enumerate(self.numbers)}

    def number_at(self, position: int) -> int:
        return self.numbers[position % len(self.numbers)]


class OwnSequence:
    """Brings a slot's env to a given start, by the quickest way that has been seen to give a new env's."""

    def __init__(self, slots: Slots, first: TwoStarts, wears: bool) -> None:
        self._slots, self._walks_on = slots, not wears
        self.jumps = not wears and not slots.is_batch
        self._compares_info = first.info_repeats and not slots.is_batch
        self._drawn_from = sorted(first.draws)
        self._walks: dict[int, Walk] = {}
        for group in self._slots_that_start_alike(first):
            self._walks |= dict.fromkeys(group, self._survey(group))

    def start(self, slot: int, number: int, needs_new_env: bool) -> tuple[EnvCopy, tuple[Tree, object]]:
        walk, held = self._walks[slot], self._slots.copies[slot]
        position = walk.positions[number]
        if self.jumps and not needs_new_env:
            used = self.jump(slot, position)
            with suppress(Exception):  # It need not bear a state that we have pieced together.
                start = used.reset(self._slots.seed_of(number))
                if self._is_as_new(used, start, walk.starts[position]):
                    return used, start
            self.give_up_jumping()
        elif self._walks_on and not needs_new_env and held and 0 < held.resets <= position < len(walk.starts):
            used = self.walk(self._slots.ready(slot), slot, position)
            start = used.reset(self._slots.seed_of(number))
            if self._is_as_new(used, start, walk.starts[position]):
                return used, start
            self._walks_on = False  # Its steps move the sequence on, or are counted.
        new = self.walk(self._slots.unused(slot), slot, position)
        return new, new.reset(self._slots.seed_of(number))

    def walk(self, copy: EnvCopy, slot: int, position: int) -> EnvCopy:
        """Until just before that reset."""
        while copy.resets < position:
            copy.reset(self._slots.seed_of(self._walks[slot].number_at(copy.resets)))
        return copy

    def jump(self, slot: int, position: int) -> EnvCopy:
        used = self._slots.ready(slot)
        self._walks[slot].starts[position].before.open_in(used.adapter.env, self._walks[slot].moving)
        used.resets = len(self._walks[slot].starts)  # It can no longer walk to any start.
        return used

    def repeats(self, recording: Recording, slot: int, steps: int | None) -> bool:
        """Whether the most used copy of that slot's sequence can jump back to the recorded episode, and replay it."""
        held = enumerate(self._slots.copies)
        alike = [(each.plays, at) for at, each in held if each and self._walks[at] is self._walks[slot]]
        with suppress(Exception):
            return recording.repeats_on(self.jump(max(alike)[1], recording.earlier_resets), steps)
        return False

    def give_up_jumping(self) -> None:
        """Some of its state is not in a bookmark, so the episodes so far may have been others."""
        self.jumps = False
        raise StartOver

    def seen_before(self) -> tuple[int, int]:
        """How many of how many held-out starts are among those that were passed over."""
        walks = dict.fromkeys(self._walks.values())
        usual = {self._identity(start) for walk in walks for start in walk.starts[: walk.skipped]}
        played = [self._identity(start) in usual for walk in walks for start in walk.starts[walk.skipped :]]
        return sum(played), len(played)

    def _describe(self, before: Bookmark, start: tuple[Tree, object], copy: EnvCopy) -> Start:
        state = [*counters_of(copy.adapter.env), *self._generators(copy)]
        return Start(before, trees.digest(start[0]), trees.digest(start[1]), state)

    def _generators(self, copy: EnvCopy) -> list[bytes | None]:
        states = generator_states(copy.adapter.env) if self._drawn_from else {}
        return [states.get(path) for path in self._drawn_from]

    def _identity(self, start: Start) -> tuple[int, int]:
        return start.observation, start.info * self._compares_info

    def _is_as_new(self, used: EnvCopy, start: tuple[Tree, object], expected: Start) -> bool:
        found = self._describe(expected.before, start, used)
        return self._identity(found) == self._identity(expected) and found.state == expected.state

    def _slots_that_start_alike(self, first: TwoStarts) -> list[list[int]]:
        """A vector env's rows may be different tasks, or seeded differently. Each then has a sequence of its own."""
        slots = self._slots
        if not slots.source.split:
            return [list(range(len(slots.copies)))]
        groups = {(first.observations[0], *map(first.draws.get, self._drawn_from)): [0]}
        for slot in range(1, len(slots.copies)):
            new = slots.unused(slot)
            groups.setdefault((new.start(first.seed), *self._generators(new)), []).append(slot)
        return list(groups.values())

    def _survey(self, group: list[int]) -> Walk:
        slots = self._slots
        numbers = [number for number in range(slots.start_count) if number % len(slots.copies) in group]
        walk = Walk(numbers, skipped=0 if slots.source.settings.held_out_from is None else len(numbers))
        if numbers and (self.jumps or walk.skipped or len(numbers) > len(group)):
            walker = slots.renew(group[0], slots.seed)
            for position in range(walk.skipped + len(numbers)):
                before = Bookmark(walker.adapter.env)
                start = walker.reset(slots.seed_of(walk.number_at(position)))
                walk.starts.append(self._describe(before, start, walker))
            later = [start.before for start in walk.starts[1:]]
            for _ in range(2 if self.jumps else 0):
                later.append(Bookmark(walker.adapter.env))
                walker.reset(slots.seed)
            walk.moving = {name for one, other in pairwise(later) for name in one.differences(other)}
        return walk
