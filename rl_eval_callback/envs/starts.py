"""Where an env's start states come from, found by resetting new copies of it."""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from rl_eval_callback.envs.adapter import SingleAdapter
from rl_eval_callback.envs.replay import EnvCopy, counters_of, generator_states
from rl_eval_callback.support import trees

UNSEEDED = (
    "The env ignores its reset seed, so evaluations do not share start states and their scores are noisier. Seed it "
    "in `reset`, or pass a factory that has a `seed` parameter."
)
SEED_IS_FIXED = (
    "The env ignores its reset seed, so the `seed` setting does not choose its start states. Pass a factory that has a "
    "`seed` parameter without a default."
)


class Starts(Enum):
    """What decides where an episode starts."""

    RESET_SEED = auto()
    FACTORY_SEED = auto()
    SEQUENCE = auto()
    """The env walks through starts of its own, the same for each new copy: a list, a counter or a generator."""
    CHANCE = auto()


class TwoStarts:
    """A new env's first two resets with one seed."""

    def __init__(self, copy: EnvCopy, seed: int) -> None:
        self.seed, self.info_repeats = seed, False
        first, first_info = trees.copied(copy.reset(seed))
        counters = counters_of(copy.adapter.env)
        before = generator_states(copy.adapter.env) if isinstance(copy.adapter, SingleAdapter) else {}
        second, second_info = trees.copied(copy.reset(seed))
        self.were_counted = counters != counters_of(copy.adapter.env)
        """Whether the env counts its resets, so that these two may have worn it."""
        after = generator_states(copy.adapter.env) if before else {}
        self.draws = {path: state for path, state in before.items() if after.get(path) != state}
        """The generators that a reset moves on, whatever its seed. Two draws of a few goals often agree by chance."""
        self.observations = [trees.digest(first), trees.digest(second)]
        # A goal or a task may show only there. A batch's info may be left over from its last step.
        self.infos = [trees.digest(first_info), trees.digest(second_info)] if copy.adapter.rows == 1 else [0, 0]
        self.values = [trees.flat_values(first), trees.flat_values(second)]
        self.leaves = [[trees.to_numpy(leaf) for _, leaf in trees.leaves(each)] for each in (first, second)]

    @property
    def look_alike(self) -> bool:
        return self.observations[0] == self.observations[1] and self.infos[0] == self.infos[1]

    def walks_in_step_with(self, other: "TwoStarts") -> bool:
        """Whether some value changes at a reset, and alike in both envs."""
        ours, theirs = self.values, other.values
        if len({each.shape for each in (*ours, *theirs)}) > 1:
            return self.observations == other.observations
        if self.observations[0] == self.observations[1]:
            return self.infos == other.infos and (not self.look_alike or self.draws.items() <= other.draws.items())
        return bool(((ours[0] != ours[1]) & (ours[0] == theirs[0]) & (ours[1] == theirs[1])).any())

    def rows_walk_in_step(self) -> bool:
        """Whether some value changes at a reset, and by as much in all rows of a batch."""
        changes = (
            (trees.flat_values(second) - trees.flat_values(first)).reshape(len(first), -1)
            for first, second in zip(*self.leaves, strict=True)
            if first.ndim and len(first) > 1 and first.shape == second.shape
        )
        return any(np.any((each[0] != 0) & np.isclose(each, each[0], 1e-6, 0).all(0)) for each in changes)


def find_starts(first: TwoStarts, build: Callable[[int], EnvCopy], seed: int, factory_takes_seed: bool) -> Starts:
    """For an env that is not known to follow its reset seed. `build(seed)` replaces the env that was tried."""
    again = TwoStarts(build(seed), first.seed)
    first.info_repeats = first.infos == again.infos
    had_draws, first.draws = bool(first.draws), dict(first.draws.items() & again.draws.items())
    if had_draws and not first.draws and first.look_alike and first.observations == again.observations:
        return Starts.RESET_SEED  # Its unseeded generator does not show in its starts.
    if first.observations[0] == first.observations[1] and first.infos != again.infos and not first.draws:
        return Starts.RESET_SEED  # Its info only tells the time.
    if first.observations[0] != again.observations[0]:
        return Starts.CHANCE
    if factory_takes_seed and not first.walks_in_step_with(TwoStarts(build(seed + 1), first.seed)):
        return Starts.FACTORY_SEED
    return Starts.SEQUENCE if first.observations == again.observations else Starts.CHANCE
