"""May an env that the factory built with one seed play another seed's episode?

The seed may show only where the recorded episode never goes, so a replay cannot tell. New envs with different seeds
must also be alike in their attributes, apart from generators that no episode draws from, such as a space's.
"""

from collections.abc import Collection
from typing import cast

from gymnasium.wrappers import PassiveEnvChecker

from rl_eval_callback.envs.description import describe, describe_with_values, generator_at
from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.envs.reached_names import names_reached
from rl_eval_callback.envs.replay import EnvCopy, Recording
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts.evidence import GeneratorStates
from rl_eval_callback.support import entries
from rl_eval_callback.support.entries import Path, is_under
from rl_eval_callback.support.generators import generator_state, is_generator

_ARGUMENTS = ("spec", "_ezpickle_kwargs")
"""Where Gymnasium notes an env's arguments."""


class FactorySeeds:
    """What is known of the difference that the factory's seed makes to one task's single envs."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.compared: set[int] = set()
        self._noise: set[Path] = set()
        """The attributes in which new envs differ although they have one seed."""
        self._generators: set[Path] = set()
        """Those that follow the seed."""
        self._notes: set[Path] = set()
        """The layers' own attributes that hold the seed itself. A reset may read one, so each gets the episode's."""
        self.watched: dict[int, tuple[EnvCopy, GeneratorStates]] = {}
        """Their states at the start of each slot's episode, if its env was not built for it."""

    def build_and_compare(self, recording: Recording, slot: int, seed: int) -> bool:
        """Build the slot's env with this seed, and say whether it is like the recorded one."""
        paths = _differences_from(recording, new := self._slots.renew(slot, seed))
        generators = {path for path in paths if generator_at(new.adapter.env, path) is not None}
        if paths := paths - generators:
            paths -= (notes := _mere_notes_of_the_seed(recording, new, paths))
            self._notes |= {path for path in notes if len(path) == 2}
        if not self._are_noise(paths):
            self._noise |= _differences_from(recording, self._slots.renew(slot, recording.built_with))
            self._slots.renew(slot, seed)
        self._generators |= generators
        self.compared.add(seed)
        return self._are_noise(paths)

    def begin_episode(self, slot: int, seed: int) -> None:
        """Call it before the slot's env is reset. It is watched from then on, unless it was built for this episode."""
        if (copy := self._slots.copies[slot]) is None:
            return
        for depth, name in self._notes:
            layer = all_layers(copy.adapter.env, rows=1)[cast("int", depth)]
            setattr(layer, str(name), seed)
        if self._generators and (copy.is_stepped or copy.built_with != seed):
            self.watched[slot] = copy, _states_at(self._generators, copy)

    def end_episode(self, slot: int) -> bool:
        """Stop watching the slot. Says whether its episode has drawn what an env that was built for it would not."""
        copy, before = self.watched.pop(slot, (None, {}))
        return copy is not None and copy is self._slots.copies[slot] and _states_at(before, copy) != before

    def _are_noise(self, paths: set[Path]) -> bool:
        return all(is_under(path, self._noise) for path in paths)


def _differences_from(recording: Recording, new: EnvCopy) -> set[Path]:
    """Reset a new env as the recorded one was, and give the paths at which their attributes then differ."""
    assert recording.as_started is not None
    as_built = describe(new.adapter.env).attributes
    while new.resets <= recording.earlier_resets:
        new.reset(recording.seed)
    description, values = describe_with_values(new.adapter.env)
    ours, theirs = recording.as_started.attributes, description.attributes
    held, paths = dict(zip(theirs, values, strict=False)), entries.differing(ours, theirs)

    def says_nothing(path: Path) -> bool:
        if type(held.get(path[:1])) is PassiveEnvChecker:  # It keeps the first observation, and changes no episode.
            return True
        # A simulator's state, such as MuJoCo's data, is read as one pickle. That differs even between equal envs.
        value, before, after = held.get(path), as_built.get(path), theirs.get(path)
        is_pickled = type(before) is type(after) is int and not entries.is_data(value) and not is_generator(value)
        return is_pickled and before != after

    # Where an entry has come or gone inside an attribute, as in a log, it is its holder that differs.
    whole = (ours.keys() & theirs.keys()) | {path for path in paths if len(path) <= 2}
    return {path if path in whole else path[:-1] for path in paths if not says_nothing(path)}


def _mere_notes_of_the_seed(recording: Recording, new: EnvCopy, paths: set[Path]) -> set[Path]:
    """Those of the paths that hold the factory's seed itself and that no step reads, as in a spec's arguments."""
    assert recording.as_started is not None
    description = describe(new.adapter.env)
    held = (recording.as_started.attributes, recording.built_with), (description.attributes, new.built_with)
    notes = {path for path in paths if all(each.get(path) == entries.digest(seed) for each, seed in held)}
    read = names_reached(new.adapter.env, "step") if notes else set()
    return {path for path in notes if path[1] in _ARGUMENTS or (isinstance(path[-1], str) and path[-1] not in read)}


def _states_at(paths: Collection[Path], copy: EnvCopy) -> GeneratorStates:
    found = {path: generator_at(copy.adapter.env, path) for path in paths}
    return {path: generator_state(each) for path, each in found.items() if each is not None}
