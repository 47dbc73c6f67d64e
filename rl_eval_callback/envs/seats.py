"""The single envs behind a batch's rows, and whether one may be used for a second episode."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gymnasium import wrappers

from rl_eval_callback import trees
from rl_eval_callback.envs.layers import cores, layers
from rl_eval_callback.envs.protocol import UNSEEDED, Prepare
from rl_eval_callback.envs.raw_reward import WholeEpisodes, play_on_after_lost_lives, raw_layer
from rl_eval_callback.errors import EvalError
from rl_eval_callback.isolation.generators import seed_generators

REPLAYS_BEFORE_TRUST = 3
LONGEST_REPLAY = 1000


def _frozen(observation: Any) -> Any:
    return trees.stack([observation])


def uses_box2d(env: Any) -> bool:
    """A Box2D world remembers its contacts, and only some episodes show it."""
    return any(type(value).__module__.startswith("Box2D") for value in vars(layers(env)[-1]).values())


class Seat:
    """One single env, made ready to be played."""

    def __init__(self, env: Any, prepare: Prepare) -> None:
        self.env = env
        self.patches = ExitStack()
        self.limit: float = math.inf
        prepare(env, self.patches)
        play_on_after_lost_lives(env, self.patches)
        layer = raw_layer(env)
        self.whole = None if layer is None else WholeEpisodes(env, layer, self.patches)
        # These wrappers cost a tenth of a cheap env's step, so we count the time limit in their stead.
        inner = self.whole or env
        while type(inner) in (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker):
            if "step" in vars(inner):
                break
            self.limit = min(self.limit, vars(inner).get("_max_episode_steps", math.inf))
            inner = inner.env  # type: ignore[union-attr]
        self.step: Callable[[Any], Any] = inner.step

    def reset(self, seed: int) -> Any:
        seed_generators(seed)  # For envs that draw their start state from a global generator.
        result = (self.whole or self.env).reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise EvalError("The env's `reset` must return (observation, info), as in Gymnasium.")
        return result


@dataclass
class Recording:
    """The opening of an episode on a new env, to hold a used env to."""

    row: int
    seed: int
    env: Any
    first_observation: Any
    actions: list[Any]
    reward: float = 0.0
    last_observation: Any = None

    def starts_alike(self, seat: Seat) -> bool:
        return trees.same(_frozen(seat.reset(self.seed)[0]), self.first_observation)

    def repeats_on(self, seat: Seat) -> bool:
        if not self.starts_alike(seat):
            return False
        total = 0.0
        for count, action in enumerate(self.actions, start=1):
            observation, reward, terminated, truncated, _ = seat.step(trees.copied(action))
            total += float(reward)
            if (terminated or truncated) and count < len(self.actions):
                return False
        return total == self.reward and trees.same(_frozen(observation), self.last_observation)


class Seats:
    """Gives each episode an env that behaves as a new one would.

    Building an env for every episode is always right but slow. So a used env must first replay an episode that was
    recorded on a new one; after a few exact replays envs are reused freely, and after one miss they never are.
    """

    def __init__(
        self,
        envs: Sequence[Any],
        build: Callable[[int, int], Any] | None = None,
        *,
        owned: bool,
        built_from_seed: bool = False,
    ) -> None:
        """`envs` holds None for each row that `build(row, seed)` has yet to fill."""
        self.envs = list(envs)
        self.notes: set[str] = set()
        self.recording: dict[int, Recording] = {}
        self._build = build
        self._owned = owned
        self._built_from_seed = built_from_seed
        self._seats: dict[int, Seat] = {}
        self._used: set[int] = set()
        self._recorded: dict[int, Recording] = {}
        self._replays = 0
        self._seed_checked = False
        self._reuse: bool | None = True if build is None else False if uses_box2d(envs[0]) else None
        self._prepare: Prepare = lambda env, stack: None

    def begin(self, prepare: Prepare) -> None:
        self._prepare = prepare

    def end(self) -> None:
        self.recording.clear()
        while self._seats:
            self._seats.popitem()[1].patches.close()

    def start(self, row: int, seed: int, first_seed: int) -> tuple[Seat, Any, Any]:
        """Reset an env for an episode. Row 0 comes built for `first_seed`."""
        built_for_another = self._built_from_seed and seed != first_seed and self._reuse is not True
        if self.envs[row] is None or (not self._may_reuse(row) if row in self._used else built_for_another):
            self._rebuild(row, seed)
        seat = self._seat(row)
        observation, info = seat.reset(seed)
        if row not in self._used and (self._reuse is None or not self._seed_checked):
            self.recording[row] = Recording(row, seed, seat.env, _frozen(observation), [])
        self._used.add(row)
        return seat, observation, info

    def record_actions(self, actions: Sequence[Any]) -> None:
        for row, recording in self.recording.items():
            recording.actions.append(trees.copied(actions[row]))

    def stop_recording(self, row: int, reward: float, observation: Any) -> None:
        recording = self._recorded[row] = self.recording.pop(row)
        recording.reward, recording.last_observation = reward, _frozen(observation)

    def check_seed(self) -> None:
        """Once, after the first episodes: does the same seed give the same start?"""
        if self._seed_checked or not self._recorded:
            return
        self._seed_checked = True
        recording = next(iter(self._recorded.values()))
        if recording.starts_alike(self._seat(recording.row)):
            return
        if self._build is not None:
            self._rebuild(recording.row, recording.seed)
            self._used.add(recording.row)
            self._reuse = not recording.starts_alike(self._seat(recording.row))  # If new envs differ too, keep these.
        if self._reuse:
            self.notes.add(UNSEEDED)

    def close(self) -> None:
        with ExitStack() as stack:
            for env in self.envs if self._owned else ():
                if env is not None:
                    stack.callback(env.close)

    def _seat(self, row: int) -> Seat:
        if row not in self._seats:
            self._seats[row] = Seat(self.envs[row], self._prepare)
        return self._seats[row]

    def _may_reuse(self, row: int) -> bool:
        if self._reuse is not None:
            return self._reuse
        # A factory's seed may shape the env for good, which only another seed's episode can show.
        others = [each for each in self._recorded.values() if each.env is not self.envs[row]]
        recording = next(iter(others), None) if self._built_from_seed else self._recorded.get(row)
        if recording is None:
            return False
        self._replays += 1
        if not recording.repeats_on(self._seat(row)):
            self._reuse = False
        elif self._replays == REPLAYS_BEFORE_TRUST:
            self._reuse = True
        return self._reuse is not False

    def _rebuild(self, row: int, seed: int) -> None:
        assert self._build is not None
        if row in self._seats:
            self._seats.pop(row).patches.close()
        old, self.envs[row] = self.envs[row], None
        if old is not None:
            old.close()
        env = self._build(row, seed)
        if any(other is not None and cores(other) & cores(env) for other in self.envs):
            raise EvalError(
                "The env factory returned the same env twice. Build a new one in it, or pass the env itself."
            )
        self.envs[row] = env
        self._used.discard(row)
