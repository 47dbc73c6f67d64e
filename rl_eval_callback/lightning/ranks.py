"""The ranks of a Trainer, as the group that shares each evaluation."""

from typing import Any, TypeVar, cast

import torch
from torch import distributed

from rl_eval_callback.errors import EvalError
from rl_eval_callback.evaluation import Alone
from rl_eval_callback.foreign import is_a
from rl_eval_callback.lightning.private import Trainer

T = TypeVar("T")

_UNSUPPORTED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy")


def refuse_sharding(strategy: Any) -> None:
    if is_a(strategy, *_UNSUPPORTED):
        raise EvalError(
            f"{type(strategy).__name__} is not supported, since each rank plays its episodes alone and needs the "
            "whole policy. Train with 'ddp', or score the saved checkpoints with `rl-eval`."
        )


class OneRank(Alone):
    def leaders(self, *numbers: int) -> tuple[int, ...]:
        """Rank 0's numbers."""
        return numbers

    def everywhere(self, condition: bool) -> bool:
        return condition


class Ranks(OneRank):
    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.size = trainer.global_rank, trainer.world_size
        self._device = trainer.strategy.root_device

    def broadcast(self, value: T) -> T:
        box = [value]
        distributed.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values: list[T | None] = [None] * self.size
        distributed.all_gather_object(values, value)
        return cast("list[T]", values)

    def leaders(self, *numbers: int) -> tuple[int, ...]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        distributed.broadcast(tensor, src=0)
        return tuple(tensor.tolist())

    def everywhere(self, condition: bool) -> bool:
        tensor = torch.tensor(int(condition), device=self._device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return bool(tensor)


def ranks_of(trainer: Trainer) -> OneRank:
    return Ranks(trainer) if trainer.world_size > 1 else OneRank()
