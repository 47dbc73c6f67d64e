"""From a tensor of actions or scores to actions of the env's space."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from rl_eval_callback.envs.batch import Actions, may_be_non_finite
from rl_eval_callback.errors import EvalError
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import has_float64

Space: TypeAlias = Any
"""A Gymnasium space, or None for an env that declares none."""

HIGHEST_SCORE = "the highest of its scores"


@dataclass(frozen=True)
class Reading:
    """How a policy's output is turned into actions."""

    read: Callable[[Any], Actions]
    description: str
    draws_are_unused: bool = False
    """Whether the action is known to be a mode, whatever else the policy samples beside it."""
    read_arrays: Callable[[Any], Actions] | None = None
    """A version of `read` that gives NumPy arrays, where that is quicker."""

    def after(self, select: Callable[[Any], Any]) -> "Reading":
        read, arrays = self.read, self.read_arrays
        return replace(
            self,
            read=lambda output: read(select(output)),
            read_arrays=arrays and (lambda output: arrays(select(output))),
        )


@dataclass(frozen=True)
class TensorReader:
    """Chooses the reading of one tensor that has a row for each observation."""

    rows: int
    deterministic: bool
    clips: bool = False

    def _box(self, output: torch.Tensor, space: spaces.Box) -> Reading:
        shape, dtype = self._shape(output, space), _torch_type(space)
        if dtype is torch.float64 and not has_float64(output.device):
            return self._box(output.cpu(), space).after(torch.Tensor.cpu)
        if self.clips:
            low, high = (torch.tensor(bound, device=output.device) for bound in (space.low, space.high))
            return Reading(
                lambda values: Actions(values.reshape(shape).to(dtype).clamp(low, high), values), "actions, clipped"
            )
        if output.shape == shape and output.dtype == dtype:
            return Reading(lambda values: Actions(values, values), "actions")
        return Reading(lambda values: Actions(values.reshape(shape).to(dtype), values), "actions")

    def _discrete(self, output: torch.Tensor, space: Space) -> Reading:
        start, choices = int(space.start), int(space.n)
        if choices == 1 or output.shape != (self.rows, choices):
            return self._whole_numbers(output, space, start, start + choices - 1)
        if not self.deterministic and not _is_one_hot(output):
            raise EvalError(
                "`deterministic=False` needs a distribution to sample from, and these scores could be logits, "
                "probabilities or Q-values. Write a method that returns the distribution that training samples from, "
                "such as a `Categorical`, and name it in `policy`."
            )

        def read(scores: torch.Tensor) -> Actions:
            best, choice = scores.max(1)
            return Actions(choice + start if start else choice, best)

        def read_arrays(scores: torch.Tensor) -> Actions:
            array = trees.to_numpy(scores)
            choice = array.argmax(1)
            return Actions(
                choice + start if start else choice, array[rows, choice] if may_be_non_finite(array) else None
            )

        rows = np.arange(self.rows)
        return Reading(read, HIGHEST_SCORE, read_arrays=read_arrays)

    def _whole_numbers(self, output: torch.Tensor, space: Space, low: Any, high: Any) -> Reading:
        shape, dtype = self._shape(output, space), _torch_type(space)

        def check(values: torch.Tensor) -> None:
            array = trees.to_numpy(values.reshape(shape)) * 1
            wrong = np.isfinite(array) & ((array != np.round(array)) | (array < low) | (array > high))
            if wrong.any():
                raise EvalError(
                    f"The policy gave {array[wrong][0]:g}, which is not an action of {space}. Return the action "
                    "itself, chosen as training does but without its noise: compare a probability with 0.5, or a logit "
                    "with 0."
                )

        def read_floats(values: torch.Tensor) -> Actions:
            check(values)  # Logits can start out as whole numbers.
            return Actions(values.nan_to_num().reshape(shape).to(dtype), values)

        check(output)
        if output.is_floating_point():
            return Reading(read_floats, "actions")
        if output.shape == shape and output.dtype == dtype:
            return Reading(lambda values: Actions(values, None), "actions")
        return Reading(lambda values: Actions(values.reshape(shape).to(dtype), None), "actions")

    def _shape(self, output: torch.Tensor, space: Space) -> tuple[int, ...]:
        shape = (self.rows, *space.shape)
        one_number = output.shape in ((self.rows,), (self.rows, 1)) and shape in ((self.rows,), (self.rows, 1))
        if output.shape != shape and not one_number:
            raise self._misfit(output, space)
        return shape

    def _misfit(self, output: torch.Tensor, space: Space) -> EvalError:
        wanted = "one entry for each of its parts" if space.shape is None else f"shape {(self.rows, *space.shape)}"
        if isinstance(space, spaces.Discrete):
            wanted += f", or {(self.rows, int(space.n))} for scores"
        if space.shape and output.shape[2:] == space.shape:
            wanted += ". If that is a chunk of actions, say how many to play in `n_action_steps`"
        return EvalError(
            f"The policy returned shape {tuple(output.shape)} for a batch of {self.rows}, but the action space "
            f"{space} needs {wanted}. Check that `policy` names the actor and that the env is the one it trained on."
        )


def _torch_type(space: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype=space.dtype)).dtype


def _is_one_hot(scores: torch.Tensor) -> bool:
    return bool(((scores == 0) | (scores == 1)).all() and (scores.sum(1) == 1).all())
