"""The ranks of a Trainer, as the group that shares each evaluation.

They talk through the process group's key-value store, not by collectives. A rank that waits in a collective cannot
run Lightning's SIGTERM handler, whose own broadcast the other ranks then wait for. And gloo aborts the process if it
still holds the tensors of a collective when Python exits.
"""

import math
import pickle
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import distributed

from rl_eval_callback.dispatch.pending_score import Alone
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning.private import Trainer
from rl_eval_callback.support.foreign import is_lightnings

T = TypeVar("T")

PATIENCE_AFTER_SIGTERM_S = 3
"""How long to wait for a rank that is only a little behind. One that takes longer has stopped."""
_PART_BYTES = 4 * 2**20
"""The size of a value's parts. The store takes no value above 8 MB."""
_LONGEST_NAP_S = 0.01
_UNSUPPORTED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy")


def refuse_sharding(strategy: Any) -> None:
    if is_lightnings(strategy, *_UNSUPPORTED):
        raise EvalError(
            f"{type(strategy).__name__} is not supported, since each rank plays its episodes alone and needs the "
            "whole policy. Train with 'ddp', or score the saved checkpoints with `rl-eval`."
        )


class OneRank(Alone):
    """The only rank of a Trainer without DDP. `Ranks` does the same across processes."""

    def leaders(self, *numbers: int) -> tuple[int, ...]:
        """These numbers as rank 0 has them."""
        return self.broadcast(numbers)

    def everywhere(self, condition: bool) -> bool:
        return all(self.gather(condition))

    def regroup(self, position: object, patience_s: float) -> bool:
        """Meet the other ranks after SIGTERM or an error, and return whether all have stopped at this position."""
        return True


class Ranks(OneRank):
    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.size = trainer.global_rank, trainer.world_size
        self._trainer = trainer
        self._keys: Iterator[str] = map(str, count())
        self._has_regrouped = False
        self._patience_s: float = PATIENCE_AFTER_SIGTERM_S

    def broadcast(self, value: T) -> T:
        with self._exchange() as key:
            if self.rank:
                return cast("T", self._take(key, readers=self.size - 1))
            self._put(key, value)
            # The store may live in this process, which must not end before the others have read.
            self._wait_until(lambda: not self._store.check([key]))
            return value

    def gather(self, value: T) -> list[T]:
        values = [value]
        with self._exchange() as key:
            if self.rank:
                self._put(f"{key}/from {self.rank}", value)
            else:
                values += [self._take(f"{key}/from {rank}", readers=1) for rank in range(1, self.size)]
        return self.broadcast(values)

    def regroup(self, position: object, patience_s: float) -> bool:
        self._keys, self._patience_s = (f"regrouped {number}" for number in count()), patience_s
        self._has_regrouped = True
        return all(each == position for each in self.gather(position))

    @property
    def _is_stopping(self) -> bool:
        return self._has_regrouped or bool(self._trainer.received_sigterm)

    @contextmanager
    def _exchange(self) -> Iterator[str]:
        """Begin one exchange between the ranks, under a key that is the same on all."""
        try:
            yield next(self._keys)
        except RuntimeError as error:
            if self._is_stopping:  # The store has ended with rank 0.
                raise SIGTERMException from error
            raise

    @cached_property
    def _store(self) -> Any:
        """The process group's store, under a prefix of our own, since other callbacks and earlier runs share it."""
        self._name = torch.tensor(secrets.randbits(63), device=self._trainer.strategy.root_device)
        distributed.broadcast(self._name, src=0)
        shared = distributed.distributed_c10d._get_default_store()
        return distributed.PrefixStore(f"rl_eval/{self._name.item()}", shared)  # type: ignore[attr-defined]

    def _put(self, key: str, value: object) -> None:
        """Store a value in parts. The first goes last, with the number of the others, so that all are there by then."""
        data = pickle.dumps(value)
        starts = range(_PART_BYTES, len(data), _PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{key}/{part}", data[start : start + _PART_BYTES])
        self._store.set(key, pickle.dumps((data[:_PART_BYTES], len(starts))))

    def _take(self, key: str, readers: int) -> Any:
        """Wait for a value and read it. The last of the readers deletes it."""
        store = self._store
        self._wait_until(lambda: store.check([key]))
        first, others = pickle.loads(store.get(key))
        keys = [f"{key}/{part}" for part in range(others)]
        data = b"".join([first, *map(store.get, keys)])
        if store.add(f"{key}/readers", 1) == readers:
            for each in (*keys, f"{key}/readers", key):
                store.delete_key(each)
        return pickle.loads(data)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait by polling, so that signal handlers can run."""
        started, stop_at = time.monotonic(), math.inf
        while not condition():
            now = time.monotonic()
            if self._is_stopping:
                stop_at = min(stop_at, now + self._patience_s)
            if now > stop_at:
                raise SIGTERMException
            if now - started > self._store.timeout.total_seconds():
                raise TimeoutError(
                    f"Rank {self.rank} has waited {now - started:.0f} s for another rank's part of an evaluation. If "
                    "evaluating takes that long, pass a longer `timeout` to `DDPStrategy`."
                )
            time.sleep(min((now - started) / 10, _LONGEST_NAP_S))


def ranks_of(trainer: Trainer) -> OneRank:
    return Ranks(trainer) if trainer.world_size > 1 else OneRank()
