"""The interface through which the loop plays envs, whether they are single ones or one batched env."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.info import Column, column_of_rows
from rl_eval_callback.envs.layers import core_of, sub_envs
from rl_eval_callback.envs.reward import Tap
from rl_eval_callback.envs.slots import Prepare, Slots
from rl_eval_callback.envs.starts import Starter
from rl_eval_callback.envs.starts.evidence import Judge
from rl_eval_callback.envs.starts.facts import Starts
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Array, Tree


class Actions(NamedTuple):
    """The actions of the whole batch, in the env's action space."""

    values: Tree
    floats: Array | None
    """What the actions were made from, before any clipping or argmax. A NaN shows here."""
    ahead: tuple["Actions", ...] = ()
    """The actions of the next steps, where the policy has chosen those already."""


class EnvBatch(ABC):
    """Resets, steps and renders a batch of constant size, and keeps no scores.

    Episode `i` belongs in row `i % rows`.
    """

    kind: str
    rows: int
    action_space: Any
    """The action space of one row, or None if the env declares none."""
    step_limit: int | None
    independent: bool
    """Whether a row can start an episode while the others play on."""
    rows_are_alike = False
    """Whether any row can play any episode, with the same outcome."""
    may_reset_within_step = False
    """Whether the observation after an episode's last step may already be the next episode's first."""

    seed: int
    can_build: bool
    is_seeded: bool
    task: str | None = None
    layout: object = None
    """The shapes and types of an observation. Envs with equal layouts can share a batch."""
    waited_s = 0.0
    """The seconds spent waiting for workers to step."""

    cap: int
    wants_masks = films = False
    """The player sets `cap`, `wants_masks` and `films` before it plays."""

    @property
    def replayable(self) -> bool:
        """Whether one episode can be played again on its own."""
        return self.independent and self.is_seeded

    @abstractmethod
    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        """Start these episodes, given by row, and put their info into `step`."""

    @abstractmethod
    def observe(self) -> Tree: ...

    @abstractmethod
    def masks(self, step: Step) -> Array | None:
        """Each row's legal actions, or None if the env offers no mask."""

    def send(self, actions: Actions, step: Step) -> bool:
        """Hand the actions to any workers, before `step`. Gives True if they are now stepping in the background."""
        return False

    @abstractmethod
    def step(self, actions: Actions, step: Step) -> None:
        """Step the rows that are playing, and put what happened into `step`."""

    def column(self, step: Step, key: str, rows: Iterable[int], strict: bool = True) -> Column | None:
        """What this step's info says under a dotted key, at least for these rows."""
        return column_of_rows(step.info, key, rows, strict)

    def infos(self, step: Step, rows: Iterable[int]) -> list[Any]:
        """The infos of these rows' envs, as those gave them."""
        return [step.info[row] for row in rows] if self.independent else [step.info]

    @abstractmethod
    def render(self, row: int) -> Any: ...

    def time_limit(self, row: int) -> float:
        """The length at which the loop must truncate this row's episode, in place of a wrapper that we bypass."""
        return math.inf

    @abstractmethod
    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        """Call it when the row's episode has ended. See `Adapter.finish_episode`."""

    @abstractmethod
    def start_timing(self, row: int) -> None:
        """Count the simulator's frames in this row's next step."""

    @abstractmethod
    def stop_timing(self, row: int) -> float:
        """Stop counting frames, and give the steps a second at which a film of this row runs in real time."""

    def identify(self, position: int) -> tuple[str | None, int]:
        """An episode's task, and its index there."""
        return self.task, position

    def require_one_task(self) -> None:  # noqa: B027 (most batches hold only one)
        """Insist that the batch holds one task only. A batch that tasks share raises, and they are played apart."""

    def cap_of(self, row: int) -> int:
        return self.cap

    def last_step(self, row: int) -> int:
        """The length at which this row's episode ends at the latest."""
        return int(min(self.time_limit(row), self.cap_of(row)))

    def locate(self, step: Step, row: int) -> str:
        _, index = self.identify(step.playing[row])
        return f"episode {index} (seed {self.seed + index}), step {step.time[row] + 1}"


class LocalEnvs(EnvBatch):
    """A batch whose envs are in this process."""

    def __init__(self, slots: Slots, seed: int) -> None:
        self.starter, self.seed, self.can_build = Starter(slots), seed, slots.can_build
        self._timers: dict[int, tuple[Tap, ExitStack]] = {}

    @property
    @abstractmethod
    def env(self) -> Env:
        """The env, or one of the envs, for looking at its wrappers."""

    @property
    def is_seeded(self) -> bool:  # type: ignore[override]
        return self.starter.facts.starts is not Starts.CHANCE

    @contextmanager
    def ready(
        self, prepare: Prepare, checks: Checks, judge: Judge, info_keys: Collection[str], first: int
    ) -> Iterator[None]:
        """Keep the envs prepared for one evaluation, in which `info_keys` are read at every step."""
        self.info_keys = info_keys
        with ExitStack() as stack:
            self.enter(prepare, stack)
            stack.enter_context(self.starter.ready(prepare, checks, judge, first))
            self.use_spaces(self.starter.facts.observation_space, self.starter.facts.action_space)
            self._patches = stack
            yield

    @abstractmethod
    def enter(self, prepare: Prepare, stack: ExitStack) -> None: ...

    def choose_rows(self, in_rounds: bool) -> None:
        """Set the batch's size, before `ready`. Only single envs have a choice."""

    def use_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Take over the spaces, which are known only once an env has been reset."""
        self.action_space = action_space

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        return self.starter[row if self.independent else 0].finish_episode(row)

    def start_timing(self, row: int) -> None:
        if isinstance(core := self._core(row), gym.Env):
            timer = self._patches.enter_context(ExitStack())
            self._timers[row] = Tap(core, timer), timer

    def stop_timing(self, row: int) -> float:
        tap, timer = self._timers.pop(row, (None, ExitStack()))
        with timer:
            frames = max(len(tap.rewards), 1) if tap else 1
        metadata = getattr(self._core(row), "metadata", None) or getattr(self.env, "metadata", {})
        return float(metadata.get("render_fps") or 30) / frames

    def close(self) -> None:
        self.starter.slots.close()

    def _core(self, row: int) -> Env:
        env = self.starter[row if self.independent else 0].env
        return core_of(env if self.independent else (sub_envs(env)[row : row + 1] or [env])[0])

    def refuse_non_finite_actions(self, step: Step) -> None:
        for row in non_finite_rows(step.unclipped, step):
            raise EvalError(
                f"The policy gave a non-finite action in {self.locate(step, row)}. Look for NaN in its weights, in "
                "the normalizer's statistics and in the observation."
            )

    def refuse_non_finite_rewards(self, step: Step) -> None:
        for row in non_finite_rows(step.reward, step):
            raise EvalError(
                f"The env gave a non-finite reward in {self.locate(step, row)}. Reset it with that seed to see why."
            )
        step.reward = np.nan_to_num(step.reward, posinf=0, neginf=0)


def stacked_masks(masks: Sequence[Any]) -> Array | None:
    """One array of the rows' masks, or None if no row has one. A row without a mask may take any action."""
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    with suppress(ValueError):
        if (anything := np.ones_like(given)).dtype != object:
            return np.array([anything if mask is None else mask for mask in masks])
    return np.fromiter(masks, object)  # Gymnasium's masks for a space of several parts are dicts or ragged tuples.


def may_be_non_finite(values: Array) -> bool:
    """Whether a value may be NaN or infinite, by NumPy's quickest test. Very large values count too."""
    return not math.isfinite(np.vdot(values, values))


def non_finite_rows(values: Array | None, step: Step) -> list[int]:
    if values is None:
        return []
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    return [row for row in np.flatnonzero(~finite).tolist() if row in step.playing]


def not_one_reward(reward: object) -> EvalError:
    return EvalError(
        f"The env's reward must be one number for each env, but is {reward!r}. Make it one with a wrapper, as in "
        "`gymnasium.wrappers.TransformReward(env, lambda reward: reward.sum())`."
    )
