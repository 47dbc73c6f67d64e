"""Single envs, stepped one by one. A finished env is never stepped."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import gymnasium as gym
import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.adapter import SingleAdapter
from rl_eval_callback.envs.batch import Actions, LocalEnvs, may_be_non_finite, not_one_reward, stacked_masks
from rl_eval_callback.envs.layers import declared_limit, env_name, layers
from rl_eval_callback.envs.reward import Transition
from rl_eval_callback.envs.slots import Prepare, Slots
from rl_eval_callback.envs.starts.facts import Starts
from rl_eval_callback.errors import EvalError, StartOver, quote
from rl_eval_callback.results import Ending
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import with_own_draws
from rl_eval_callback.support.trees import Array, Tree


class SingleEnvs(LocalEnvs):
    """A batch of single envs. If they came out of `vector`, its observation and action wrappers are applied here."""

    independent = True

    def __init__(
        self, slots: Slots, rows: int, settings: Settings, vector: Env = None, rows_of_a_round: int | None = None
    ) -> None:
        self._row_counts = {False: rows, True: rows_of_a_round or rows}
        super().__init__(slots, settings.seed)
        first = self._adapter(0)
        self.rows, self.vector, self._stacks = rows, vector, settings.batched
        self.kind = f"{env_name(first.env)} as single envs"
        if first.reward_layers.is_reshaped:
            self.kind += ", raw reward"
        self.step_limit = max(filter(None, (declared_limit(copy.adapter.env) for copy in slots.held())), default=None)
        wrappers = [] if vector is None else layers(vector)[:-1]
        observers = (each for each in reversed(wrappers) if isinstance(each, gym.vector.VectorObservationWrapper))
        self._observation_transforms = [wrapper.observations for wrapper in observers]
        self._action_transforms = [
            each.actions for each in wrappers if isinstance(each, gym.vector.VectorActionWrapper)
        ]

    @property
    def env(self) -> Env:
        return self.starter.slots.held()[0].adapter.env if self.vector is None else self.vector

    @property
    def rows_are_alike(self) -> bool:  # type: ignore[override]
        return self.vector is None and self.starter.facts.starts in (Starts.RESET_SEED, Starts.FACTORY_SEED)

    def choose_rows(self, in_rounds: bool) -> None:
        self.rows = self._row_counts[in_rounds]

    def use_spaces(self, observation_space: Any, action_space: Any) -> None:
        vector = self.vector
        self.action_space = vector.single_action_space if self._action_transforms else action_space
        self.layout = _layout(vector.single_observation_space if self._observation_transforms else observation_space)

    def enter(self, prepare: Prepare, stack: ExitStack) -> None:
        if self.vector is not None:
            prepare(self.vector, stack)
        self._steps: list[Any] = [None] * self.rows
        self._observations: Any = None
        self._rewards = np.zeros(self.rows)

    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        for row, index in episodes.items():
            try:
                observation, info, recording = self.starter.start(row, index)
            except (EvalError, StartOver):
                raise
            except Exception as error:
                where = f"episode {index} (seed {self.seed + index})"
                raise EvalError(f"The env's reset for {where} raised {quote(error)}") from error
            adapter = self._adapter(row)
            # Idle rows repeat a real observation, so that the policy never sees an impossible one.
            if self._observations is None:
                copies = [observation] * self.rows
                self._observations = np.array(copies) if _fits_one_array(observation, adapter.env) else copies
            if step.info is None:
                step.info = [info] * self.rows
            self._observations[row], step.info[row] = observation, info
            env_step = (
                with_own_draws(adapter.fastest_step) if self.starter.facts.draws_globally else adapter.fastest_step
            )
            self._steps[row] = recording.recorded(env_step) if recording else env_step

    def observe(self) -> Tree:
        batch = self._observations
        if type(batch) is list:
            if not self._stacks and not self._observation_transforms:
                return list(batch)
            batch = _stacked(batch)
        for transform in self._observation_transforms:
            batch = transform(trees.copied(batch))  # Some write into their input.
        return batch

    def masks(self, step: Step) -> Array | None:
        masks = {}
        for row in step.playing:
            masks[row], env = step.info[row].get("action_mask"), self.starter[row].env
            if masks[row] is None and env.has_wrapper_attr("action_masks"):
                masks[row] = env.get_wrapper_attr("action_masks")()
        return stacked_masks([masks.get(row) for row in range(self.rows)])

    def step(self, actions: Actions, step: Step) -> None:
        values, floats, _ = actions
        batch = step.action = trees.moved(values, None)
        step.unclipped = batch if floats is values else trees.to_numpy(floats)
        if floats is not None and may_be_non_finite(step.unclipped):
            self.refuse_non_finite_actions(step)
        for transform in self._action_transforms:
            batch = transform(trees.copied(batch))
        by_row = batch.copy() if type(batch) is np.ndarray else _rows_of(trees.copied(batch))  # Some envs write to it.
        observations, rewards, infos = self._observations, self._rewards, step.info
        steps: list[Callable[[Tree], Transition]] = self._steps
        ended: dict[int, Ending] = {}
        reward: Any = 0.0
        total, draws = 0.0, self.starter.draws
        if draws is not None:
            draws.before_step()
        try:
            for row in step.playing:
                observations[row], reward, terminated, truncated, infos[row] = steps[row](by_row[row])
                rewards[row] = number = reward if type(reward) is float else float(reward)
                total += number
                if terminated or truncated:
                    ended[row] = "terminated" if terminated else "truncated"
        except EvalError:
            raise
        except Exception as error:
            if isinstance(reward, Mapping) or trees.flat_values(reward).size > 1:
                raise not_one_reward(reward) from error
            raise EvalError(f"Stepping the env in {self.locate(step, row)} raised {quote(error)}") from error
        if draws is not None:
            draws.after_step()
        step.reward, step.ended = rewards, ended
        if total - total:  # It is not finite.
            self.refuse_non_finite_rewards(step)

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        if self.starter.draws is not None:
            self.starter.draws.pause()
        return super().finish_episode(row)

    def render(self, row: int) -> Any:
        return self.starter[row].env.render()

    def time_limit(self, row: int) -> float:
        return self._adapter(row).time_limit

    def _adapter(self, row: int) -> SingleAdapter:
        return cast("SingleAdapter", self.starter[row])


def _layout(space: gym.Space[Any]) -> object:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [
            (key, _layout(each)) for key, each in (space.items() if isinstance(space, Mapping) else enumerate(space))
        ]
    return type(space).__name__, getattr(space, "shape", None), str(getattr(space, "dtype", None))


def _fits_one_array(observation: object, env: Env) -> bool:
    """Whether all observations can share one array. Not if they are integers, since a step may give floats."""
    if not isinstance(observation, np.ndarray) or observation.shape != env.observation_space.shape:
        return False
    return bool(observation.dtype.kind == "f" or observation.dtype == np.uint8)


def _stacked(observations: list[Tree]) -> Tree:
    try:
        if not isinstance(observations[0], gym.spaces.GraphInstance):
            return trees.stack(observations)
    except (ValueError, RuntimeError, KeyError):
        pass
    raise EvalError(
        "The env's observations are graphs or differ in shape, so they do not stack into a batch. Pass "
        "`batched=False`, and the policy is given one at a time."
    )


def _rows_of(batch: Tree) -> Sequence[Tree]:
    if isinstance(batch, np.ndarray):
        return list(batch)
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(_rows_of, batch.values()), strict=True)]
    return list(zip(*map(_rows_of, batch), strict=True))
