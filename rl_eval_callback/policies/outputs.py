"""From what a policy returns to actions in the env's space. The reading is chosen once, from a trial output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import distributions as D

from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.action_spaces import Reading, Space, TensorReader
from rl_eval_callback.policies.distributions import draw, greedy, is_distribution, sampler_of
from rl_eval_callback.policies.noise.serving import uncounted
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees

_ACTION_KEYS = ("action", "actions", "logits", "action_value")
_CHOICES = (D.Categorical, D.Bernoulli)


@dataclass(frozen=True)
class Reader(TensorReader):
    """Chooses the reading for one batch size and mode."""

    unbatched: bool = False
    """Whether the output is for one observation. It is then read as a batch of one."""
    n_obs_steps: int | None = None
    n_action_steps: int | None = None
    """If set, the actions are read as `[rows, n_action_steps, ...]`."""

    @classmethod
    def of(cls, settings: Settings, rows: int, clips: bool = False) -> "Reader":
        rows, steps = rows if settings.batched else 1, (settings.n_obs_steps, settings.n_action_steps)
        return cls(rows, settings.deterministic, clips, not settings.batched, *steps)

    @property
    def _axes(self) -> tuple[int, ...]:
        return (self.rows, self.n_action_steps) if self.n_action_steps else (self.rows,)

    def choose_reading(self, output: Any, space: Space) -> Reading:
        """Choose how to read outputs like this one. For a distribution, that may draw a sample."""
        if is_distribution(output):
            return self._distribution(output, space)
        if isinstance(output, Mapping):
            return self._mapping(output, space)
        if isinstance(output, tuple | list) and not self._is_list_of_rows(output):
            return self._sequence(output, space)
        if isinstance(output, np.ndarray | list) or (self.unbatched and isinstance(output, int | float | np.generic)):
            return self.choose_reading(_as_tensor(output), space).after(_as_tensor)
        if not isinstance(output, torch.Tensor):
            raise EvalError(
                f"The policy returned a {type(output).__name__}. It is given a batch of {self.rows} observations "
                "and must return a batch of actions, logits or a distribution."
            )
        if self.unbatched:
            return self._without_batch_axis(output, space)
        if self.n_action_steps:
            return self._chunk(output, space, self.n_action_steps)
        if space is None:
            return Reading(lambda values: Actions(values, values if values.is_floating_point() else None), "actions")
        if isinstance(space, spaces.Box):
            return self._box(output, space)
        if isinstance(space, spaces.Discrete):
            return self._discrete(output, space)
        if isinstance(space, spaces.MultiDiscrete):
            return self._multi_discrete(output, space)
        if isinstance(space, spaces.MultiBinary):
            return self._whole_numbers(output, space, 0, 1)
        raise self._misfit(output, space)

    def _chunk(self, output: torch.Tensor, space: Space, length: int) -> Reading:
        """Choose the reading of a chunk of actions. Each step of each row is read as a row of its own."""
        problem = EvalError(
            f"With `n_action_steps={length}` the policy must return `[rows, horizon, ...]` with a horizon of at least "
            f"{length}. For {self.rows} rows and the action space {space}, it returned shape {tuple(output.shape)}."
        )
        if output.ndim < 2 or len(output) != self.rows or output.shape[1] < length:
            raise problem
        flat = replace(self, rows=self.rows * length, n_action_steps=None)
        try:
            inner = flat.choose_reading(output[:, :length].flatten(0, 1), space)
        except EvalError as error:
            raise problem if "returned shape" in str(error) else error from None

        def read(chunk: torch.Tensor) -> Actions:
            actions = inner.read(chunk[:, :length].flatten(0, 1))
            return trees.map_leaves(lambda leaf: leaf.unflatten(0, self._axes), actions)  # type: ignore[no-any-return]

        return Reading(read, f"{inner.description}, {length} at a time")

    def _without_batch_axis(self, output: torch.Tensor, space: Space) -> Reading:
        batched = replace(self, unbatched=False)
        try:
            return batched.choose_reading(output[None], space).after(lambda values: values[None])
        except EvalError:
            if output.shape[:1] != (1,):
                raise
        return batched.choose_reading(output, space)  # It has added the axis itself.

    def _is_list_of_rows(self, output: Sequence[Any]) -> bool:
        if self.unbatched:
            return isinstance(output, list) and all(isinstance(item, int | float | np.generic) for item in output)
        rows = isinstance(output, list) and len(output) == self.rows
        return rows and all(isinstance(item, int | float | list | np.generic | np.ndarray) for item in output)

    def _distribution(self, output: Any, space: Space) -> Reading:
        choose = greedy if self.deterministic else draw
        with uncounted():
            inner = self.choose_reading(choose(output), _from_zero(space))
        start, cls = getattr(space, "start", 0), type(output)
        offset, choose_alike = bool(np.any(start)), greedy if self.deterministic else sampler_of(cls)

        def read(distribution: Any) -> Actions:
            values, floats, _ = inner.read((choose_alike if type(distribution) is cls else choose)(distribution))
            base = distribution.base_dist if isinstance(distribution, D.Independent) else distribution
            if isinstance(base, _CHOICES):
                # The choice among NaNs looks like any other.
                probs = base.probs[None] if self.unbatched else base.probs
                floats = (probs[:, : self.n_action_steps] if self.n_action_steps else probs).reshape(*self._axes, -1)
            return Actions(values + torch.as_tensor(start, device=values.device) if offset else values, floats)

        verb = "the mode of" if self.deterministic else "a sample from"
        return Reading(read, f"{verb} a {type(output).__name__}", draws_are_unused=True)

    def _mapping(self, output: Mapping[Any, Any], space: Space) -> Reading:
        keys = list(output.keys())
        if isinstance(space, spaces.Dict) and all(key in keys for key in space):
            return self._composite({key: self.choose_reading(output[key], space[key]) for key in space}, dict)
        if self.deterministic and "mean_action" in keys:
            reading = self.choose_reading(output["mean_action"], space).after(itemgetter("mean_action"))
            return replace(reading, description="its 'mean_action'", draws_are_unused=True)
        for key in _ACTION_KEYS:
            if key in keys:
                return self.choose_reading(output[key], space).after(itemgetter(key))
        raise EvalError(
            f"The policy returned the keys {keys}, and none is 'action'. Write a method that selects it and does all "
            "that training does but the noise, and name that in `policy`."
        )

    def _sequence(self, output: Sequence[Any], space: Space) -> Reading:
        parts = {position: part for position, part in enumerate(output) if part is not None}
        heads = list(space) if isinstance(space, spaces.Tuple) else _heads(space)
        if len(heads) == len(output) > 0:
            try:
                readings = {at: self.choose_reading(output[at], head) for at, head in enumerate(heads)}
            except EvalError:
                if isinstance(space, spaces.Tuple):
                    raise
            else:
                if isinstance(space, spaces.Tuple):
                    return self._composite(readings, lambda items: tuple(value for _, value in items))
                if not any(self._is_float_column(part) for part in output):
                    return self._composite(readings, lambda items: torch.stack([value for _, value in items], dim=-1))
        candidates = [position for position, part in parts.items() if _holds_distributions(part)]
        if not candidates and len(parts) == 1:
            candidates = list(parts)
        elif not candidates and space is not None and not isinstance(space, spaces.Box):
            candidates = [position for position, part in parts.items() if self._fits(part, space)]
        if len(candidates) != 1:
            shapes = ", ".join(str(tuple(getattr(part, "shape", ()))) for part in output)
            raise EvalError(
                f"The policy returned a tuple of shapes {shapes}, and we cannot tell which is the action of {space}. "
                "Write a method that selects it and does all that training does but the noise, such as a tanh and a "
                "scale, and name that in `policy`. If one part is a recurrent state, write `policy(obs, state) -> "
                "(action, state)`."
            )
        return self.choose_reading(output[candidates[0]], space).after(itemgetter(candidates[0]))

    def _fits(self, part: Any, space: Space) -> bool:
        if self._is_float_column(part):  # A value or a log-probability, even if it is a whole number for now.
            return False
        try:
            replace(self, deterministic=True).choose_reading(part, space)
        except EvalError:
            return False
        return True

    def _is_float_column(self, part: object) -> bool:
        if not isinstance(part, torch.Tensor) or not part.is_floating_point():
            return False
        return part.numel() == 1 if self.unbatched else part.shape[1:] in ((), (1,))

    def _composite(self, readings: Mapping[Any, Reading], join: Callable[[Any], Any]) -> Reading:
        def read(output: Any) -> Actions:
            parts = {key: reading.read(output[key]) for key, reading in readings.items()}
            floats = [part.floats.reshape(*self._axes, -1) for part in parts.values() if part.floats is not None]
            joined = join([(key, part.values) for key, part in parts.items()])
            return Actions(joined, torch.cat(floats, dim=-1) if floats else None)

        description = " and ".join(dict.fromkeys(reading.description for reading in readings.values()))
        return Reading(read, description, all(reading.draws_are_unused for reading in readings.values()))

    def _multi_discrete(self, output: torch.Tensor, space: spaces.MultiDiscrete) -> Reading:
        sizes = [int(size) for size in space.nvec.reshape(-1)]
        if output.is_floating_point() and output.shape == (self.rows, sum(sizes)) and sum(sizes) > len(sizes):
            return self._sequence(output.split(sizes, 1), space).after(lambda scores: scores.split(sizes, 1))
        if space.nvec.ndim == 1 and output.shape == (self.rows, len(sizes), max(sizes)):
            return self._sequence(output.unbind(1), space).after(lambda scores: scores.unbind(1))
        return self._whole_numbers(output, space, space.start, space.start + space.nvec - 1)


def _as_tensor(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values))


def _from_zero(space: Space) -> Any:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n))
    return spaces.MultiDiscrete(space.nvec) if isinstance(space, spaces.MultiDiscrete) else space


def _heads(space: Space) -> list[Any]:
    if not isinstance(space, spaces.MultiDiscrete) or space.nvec.ndim != 1:
        return []
    return [spaces.Discrete(int(size), start=int(start)) for size, start in zip(space.nvec, space.start, strict=True)]


def _holds_distributions(part: Any) -> bool:
    if not isinstance(part, dict | tuple | list):
        return is_distribution(part)
    items = part.values() if isinstance(part, dict) else part
    return bool(items) and all(map(is_distribution, items))
