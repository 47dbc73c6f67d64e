"""From an env's observations to a policy's input."""

from collections.abc import Callable
from dataclasses import dataclass

from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.policies.windows import over_time
from rl_eval_callback.support.trees import Tree


@dataclass
class Inputs:
    """Prepares observations for the policy. Its first four fields are the stages, in order. Only `place` is needed."""

    statistics: Normalizer | None
    """An env's statistics, which apply to whole raw observations."""
    group: str | None
    """The entry of a dict observation that the policy takes."""
    normalizer: Normalizer | None
    place: Callable[[Tree], Tree]
    length: int | None = None
    """The length of the history that the policy takes, if it takes one."""
    batched: bool = True
    earlier: list[Tree] | None = None
    """The observations before the one at hand. None at an episode's start."""

    def __call__(self, observations: Tree) -> Tree:
        if self.length is None:
            is_whole = self.statistics is None and self.group is None
            return self.normalized(observations if is_whole else self.selected(observations))
        frames = [*(self.earlier or [observations] * (self.length - 1)), observations]
        return over_time(lambda joined: self.normalized(self.selected(joined)), frames, self.batched)

    def selected(self, observations: Tree) -> Tree:
        if self.statistics is not None:
            observations = self.statistics(observations)
        return observations if self.group is None else observations[self.group]

    def normalized(self, observations: Tree) -> Tree:
        return self.place(observations if self.normalizer is None else self.normalizer(observations))
