"""Record an episode on a new env, to hold other envs to it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from rl_eval_callback.envs.adapter import Adapter
from rl_eval_callback.envs.layers import all_layers, layers
from rl_eval_callback.envs.reward import Transition
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_library_class, is_env
from rl_eval_callback.support.generators import (
    Generator,
    generator_fingerprint,
    generator_state,
    is_generator,
    seed_generators,
)
from rl_eval_callback.support.trees import Tree

_STEPS_TO_WATCH_DRAWS = 100


@dataclass
class EnvCopy:
    """One env that we hold, and how far it has been used."""

    adapter: Adapter
    built_with: int
    options: Callable[[int], dict[str, Any]]
    """Gives the other arguments of a reset with this seed."""
    resets: int = 0
    plays: int = 0
    patches: ExitStack | None = None
    """Open while the env is ready for an evaluation."""
    heartbeat: Callable[[], object] = tuple

    def step(self, action: Tree) -> Transition:
        self.heartbeat()
        return self.adapter.step(trees.copied(action))

    def reset(self, seed: int) -> tuple[Tree, object]:
        self.heartbeat()
        self.resets += 1
        if self.adapter.may_draw_globally:
            seed_generators(seed)
        return self.adapter.reset(seed, **self.options(seed))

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

    number: int
    seed: int
    built_with: int
    earlier_resets: int
    start: int
    counters: list[Any]
    longest: int
    actions: list[Tree] = field(default_factory=list)
    outcomes: list[int] = field(default_factory=list)
    counted: list[int] = field(default_factory=list)
    """The positions of the counters that a reset of the last replayed env did not bring back."""
    drew_globally: bool = False

    def recorded(self, step: Callable[[Tree], Transition], watches_draws: bool = False) -> Callable[[Tree], Transition]:
        """The env's `step`, taking notes."""

        def recording_step(action: Tree) -> Transition:
            if len(self.actions) >= self.longest:
                return step(action)
            self.actions.append(trees.copied(action))
            watches = watches_draws and not self.drew_globally and len(self.actions) <= _STEPS_TO_WATCH_DRAWS
            undrawn = generator_fingerprint() if watches else None
            self.outcomes.append(trees.digest((transition := step(action))[:4]))
            self.drew_globally |= watches and undrawn != generator_fingerprint()
            return transition

        return recording_step

    def transcript(self, copy: EnvCopy, steps: int, between: Callable[[Tree], object] = lambda _: None) -> list[int]:
        """What the recorded actions lead to on an env that has just been reset."""
        outcomes = []
        for action, recorded in zip(self.actions[:steps], self.outcomes, strict=False):
            between(action)
            observation, reward, terminated, truncated, _ = copy.step(action)
            outcomes.append(trees.digest((observation, reward, terminated, truncated)))
            if outcomes[-1] != recorded and trees.flat_values((terminated, truncated)).any():
                break
        return outcomes

    def repeats_on(self, copy: EnvCopy, steps: int | None = None) -> bool:
        """Only the first `steps` are played, unless the env has counted something since it was new."""
        if copy.start(self.seed) != self.start:
            return False
        counters = counters_of(copy.adapter.env)
        self.counted = [at for at, (new, now) in enumerate(zip(self.counters, counters, strict=False)) if new != now]
        if steps is None or counters != self.counters:
            steps = self.longest
        return self.transcript(copy, steps) == self.outcomes[:steps]


def counters_of(env: Env) -> list[Any]:
    """The numbers and the lengths in the env's attributes, and in those of the objects among them."""
    values = [
        value for layer in all_layers(env, rows=1) if not has_library_class(layer) for value in vars(layer).values()
    ]
    inner = (value for value in values if not has_library_class(value))
    values += [each for value in inner for each in getattr(value, "__dict__", {}).values()]
    values += [each for value in values if isinstance(value, dict) for each in value.values()]
    return [len(each) if isinstance(each, list | set) else each for each in values if isinstance(each, _COUNTS)]


def generators_of(env: Env) -> dict[str, Generator]:
    """By path, those in the env's attributes, and in the objects and spaces among them."""
    values = {f"{depth}.{name}": each for depth, layer in enumerate(layers(env)) for name, each in vars(layer).items()}
    parts = {path: vars(each) for path, each in values.items() if hasattr(each, "__dict__") and not is_env(each)}
    values |= {f"{path}.{name}": each for path, part in parts.items() for name, each in part.items()}
    return {path: each for path, each in values.items() if is_generator(each)}


def generator_states(env: Env) -> dict[str, bytes]:
    return {path: generator_state(each) for path, each in generators_of(env).items()}


_COUNTS = (int, float, list, set)
