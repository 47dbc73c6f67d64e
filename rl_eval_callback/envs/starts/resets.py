"""Reset a new env again and again with one seed, and note what changes."""

from collections.abc import Hashable

import numpy as np

from rl_eval_callback.envs.adapter import SingleAdapter
from rl_eval_callback.envs.description import StateHistory, counters_of, generator_at, generator_states
from rl_eval_callback.envs.replay import EnvCopy
from rl_eval_callback.support import trees
from rl_eval_callback.support.entries import Path
from rl_eval_callback.support.generators import generator_state
from rl_eval_callback.support.trees import Tree

_START: Path = ("start",)


class Resets:
    """The resets of one env with one seed. The first two are made at once, and `go_on` makes more."""

    def __init__(self, copy: EnvCopy, seed: int) -> None:
        self.copy, self.seed = copy, seed
        self.observations: list[int] = []
        self.infos: list[int] = []
        self.history = StateHistory(copy.adapter.env)
        first, counters = self._reset(), counters_of(copy.adapter.env)
        before = generator_states(copy.adapter.env) if isinstance(copy.adapter, SingleAdapter) else {}
        second = self._reset()
        found = ((path, generator_at(copy.adapter.env, path)) for path in before)
        after = {path: generator_state(each) for path, each in found if each is not None}
        self.draws = {path: state for path, state in before.items() if after.get(path) != state}
        """The generators that a reset advances. The starts may not show it, since two draws often agree by chance."""
        self._traces = self.history.traces() | dict(counters_of(copy.adapter.env).items() - counters.items())
        self.leave_a_trace = not copy.adapter.stays_fresh and (bool(self._traces) or self.history.holds_iterator)
        self._values = [trees.flat_values(first), trees.flat_values(second)]
        self._leaves = [[trees.to_numpy(leaf) for _, leaf in trees.leaves(each)] for each in (first, second)]

    def go_on(self, count: int) -> None:
        """Reset until there have been `count` resets in all."""
        while len(self.observations) < count:
            self._reset()

    @property
    def look_alike(self) -> bool:
        """Whether the first two resets gave the same observation and info."""
        return self.observations[0] == self.observations[1] and self.infos[0] == self.infos[1]

    def leave_the_trace_of(self, other: "Resets") -> bool:
        """Whether both envs count their resets alike. A clock or an unseeded generator differs between them."""
        return self.history.holds_iterator or not self._traces.items().isdisjoint(other._traces.items())

    def turns(self) -> dict[Path, Hashable]:
        """The `StateHistory.turns` of the attributes, and the observations and infos if those change at all."""
        starts = {
            (*_START, name): tuple(course)
            for name, course in (("observation", self.observations), ("info", self.infos))
            if len(set(course)) > 1
        }
        return {**self.history.turns(), **starts}

    def walk_in_step_with(self, other: "Resets") -> bool:
        """Whether some value changes at the second reset, and alike in both envs."""
        ours, theirs = self._values, other._values
        if len({each.shape for each in (*ours, *theirs)}) > 1:
            return self.observations == other.observations
        if self.observations[0] == self.observations[1]:
            return self.infos == other.infos and (not self.look_alike or self.draws.items() <= other.draws.items())
        return bool(((ours[0] != ours[1]) & (ours[0] == theirs[0]) & (ours[1] == theirs[1])).any())

    def rows_walk_in_step(self) -> bool:
        """Whether some value changes at the second reset, and by as much in all rows of a batch."""
        changes = (
            (trees.flat_values(second) - trees.flat_values(first)).reshape(len(first), -1)
            for first, second in zip(*self._leaves, strict=True)
            if first.ndim and len(first) > 1 and first.shape == second.shape
        )
        return any(np.any((each[0] != 0) & np.isclose(each, each[0], 1e-6, 0).all(0)) for each in changes)

    def _reset(self) -> Tree:
        observation, info = trees.copied(self.copy.reset(self.seed))
        self.observations.append(trees.digest(observation))
        # A goal or a task may show only there. A batch's info may be left over from its last step.
        self.infos.append(trees.digest(info) if self.copy.adapter.rows == 1 else 0)
        if not self.copy.adapter.stays_fresh:
            self.history.read()
        return observation
