"""Record an episode on a new env, so that other envs can be tested by replaying it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from rl_eval_callback.envs.adapter import Adapter
from rl_eval_callback.envs.description import Description, counters_of
from rl_eval_callback.envs.leftovers import Leftovers
from rl_eval_callback.envs.plain_state import PlainState
from rl_eval_callback.envs.reward import Transition
from rl_eval_callback.support import trees
from rl_eval_callback.support.entries import Path
from rl_eval_callback.support.generators import seed_generators
from rl_eval_callback.support.trees import Tree

Transcript = tuple[int, ...]
"""A digest of a start, and one of each step after it."""


@dataclass
class EnvCopy:
    """One env that we hold, and how far it has been used."""

    adapter: Adapter
    built_with: int
    options: Callable[[int], dict[str, Any]]
    """A function from a seed to the other arguments of a reset with that seed."""
    leftovers: Leftovers | None
    """None for an env that is batched, or that we cannot build again."""
    resets: int = 0
    plays: int = 0
    is_stepped: bool = False
    as_new: PlainState | None = None
    """Its attributes after the last reset before its first step."""
    patches: ExitStack | None = None
    """What undoes the env's preparation for an evaluation. It is None between evaluations."""
    heartbeat: Callable[[], object] = tuple

    def step(self, action: Tree) -> Transition:
        self.heartbeat()
        self.is_stepped = True
        return self.adapter.step(trees.copied(action))

    def reset(self, seed: int) -> tuple[Tree, object]:
        self.heartbeat()
        self.resets += 1
        if self.adapter.may_draw_globally:
            seed_generators(seed)
        if self.leftovers and self.as_new and self.is_stepped:
            self.leftovers.put_back(self.as_new)
        start = self.adapter.reset(seed, **self.options(seed))
        if self.leftovers and not self.is_stepped:
            self.as_new = self.leftovers.note_new(self.adapter.env)
        return start

    def start(self, seed: int) -> int:
        """Reset, and give a digest of the first observation."""
        return trees.digest(self.reset(seed)[0])

    def release(self) -> None:
        patches, self.patches = self.patches, None
        if patches is not None:
            patches.close()


@dataclass
class Recording:
    """The first episode that a new env played: its actions, and digests of what they led to."""

    slot: int
    seed: int
    built_with: int
    earlier_resets: int
    counters: dict[Path, float]
    """The env's counters just after the recorded reset."""
    longest: int
    outcomes: list[int]
    """The digest of the reset, and one of each step."""
    actions: list[Tree] = field(default_factory=list)
    counted: list[Path] = field(default_factory=list)
    """The counters that a reset of the last replayed env did not bring back."""
    as_started: Description | None = None
    """The env's attributes just after the recorded reset, if envs that are built with other seeds may be reused."""

    def recorded(self, step: Callable[[Tree], Transition]) -> Callable[[Tree], Transition]:
        """Wrap the env's `step`, so that it adds to this recording."""

        def recording_step(action: Tree) -> Transition:
            if len(self.actions) >= self.longest:
                return step(action)
            self.actions.append(trees.copied(action))
            self.outcomes.append(trees.digest((transition := step(action))[:4]))
            return transition

        return recording_step

    def expected(self, steps: int | None = None) -> Transcript:
        return tuple(self.outcomes[: None if steps is None else steps + 1])

    def amend(self, transcript: Transcript) -> None:
        """Take this transcript as the expected one, since new and used envs now both give it."""
        self.outcomes, self.actions = list(transcript), self.actions[: len(transcript) - 1]

    def replay(
        self, copy: EnvCopy, steps: int | None = None, between: Callable[[Tree], object] = lambda _: None
    ) -> Transcript:
        """Reset the env with the recorded seed, and play the first `steps` of the recorded actions on it."""
        return copy.start(self.seed), *self._play(copy, steps, between)

    def verify_on(self, copy: EnvCopy, steps: int | None = None) -> bool:
        """Replay the recording on that env, and say whether it went as recorded. This updates `counted`.

        Only the first `steps` are played, unless one of the env's counters differs from a new env's.
        """
        if copy.start(self.seed) != self.outcomes[0]:
            return False
        counters = counters_of(copy.adapter.env)
        self.counted = [path for path, new in self.counters.items() if counters.get(path, new) != new]
        steps = steps if counters == self.counters else None
        return self._play(copy, steps) == self.expected(steps)[1:]

    def _play(self, copy: EnvCopy, steps: int | None, between: Callable[[Tree], object] = lambda _: None) -> Transcript:
        outcomes = []
        for action, recorded in zip(self.actions[:steps], self.outcomes[1:], strict=False):
            between(action)
            observation, reward, terminated, truncated, _ = copy.step(action)
            outcomes.append(trees.digest((observation, reward, terminated, truncated)))
            # An episode that has gone another way may end sooner, and a finished env is never stepped.
            if outcomes[-1] != recorded and trees.flat_values((terminated, truncated)).any():
                break
        return tuple(outcomes)
