"""The journal: what our own calls change in a live policy, so that it can be put back.

A change that appears during one of our calls is ours. One that appears between them came from the env, `on_step` or
another thread, and stays.
"""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from rl_eval_callback.policies.journal.records import Place, Record, record_of, size_of
from rl_eval_callback.policies.journal.watch import Watch
from rl_eval_callback.support.foreign import is_users
from rl_eval_callback.support.trees import ARRAYS
from rl_eval_callback.support.walking.holders import Holder
from rl_eval_callback.support.walking.structure import Structure

T = TypeVar("T")

LARGE_ARRAY = 2**18
"""Weights, and arrays with more values than this, are copied only once a trial call is about to write to them."""

_OTHER_THREADS_S = 0.05


class Journal:
    """A `Record` of each holder. `ours` are the places that our calls have changed."""

    def __init__(self, *structures: Structure) -> None:
        self.ours: dict[Place, None] = {}
        self.user_logs: set[Place] = set()
        """Those of ours in which the user keeps notes on the evaluation. They stay."""
        self._kept: list[tuple[Place, object]] = []
        self._gradients: dict[nn.Parameter, torch.Tensor | None] = {}
        self._theirs: set[Place] = set()
        self._claimed_in_play: set[Place] = set()
        self._records: list[Record] = []
        self._uncopied: list[Holder] = []
        self._seen: set[int] = set()
        self._watch: Watch | None = None
        self._is_in_call = False
        for structure in structures:
            self.add(structure.holders)

    def add(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            contents = holder.contents
            if id(contents) in self._seen:
                continue
            self._seen.add(id(contents))
            if not isinstance(contents, ARRAYS):
                self._records.append(record_of(holder))
            elif (size := size_of(contents)) is not None:
                if (
                    size > LARGE_ARRAY
                    or size * holder.copies > 16 * LARGE_ARRAY
                    or getattr(contents, "requires_grad", False)
                ):
                    self._uncopied.append(holder)
                else:
                    self._records.append(record_of(holder))
        vars(self).pop("_by_storage", None)

    def changes(self, thorough: bool = False) -> list[Place]:
        """The places that differ from what they first held, other than those that others have written to."""
        records = (record for record in self._records if thorough or not record.is_long_and_looks_unchanged())
        places = (Place(record, key) for record in records for key in record.changed_keys())
        return [place for place in places if place not in self._theirs]

    def attributes_of(self, owner: object) -> list[Place]:
        records = (record for record in self._records if record.holder.owner is owner)
        return [Place(record, key) for record in records for key in record.saved if isinstance(key, str)]

    def claim(self) -> list[Place]:
        """After a trial call: what has changed is ours, unless it goes on changing without us. Gives all of it."""
        changes = self.changes()
        if (new := [place for place in changes if place not in self.ours]) and other_threads_run_user_code():
            values = [place.read() for place in new]
            time.sleep(_OTHER_THREADS_S)
            self._theirs.update(place for place, value in zip(new, values, strict=True) if not place.holds(value))
        changes = [place for place in changes if place not in self._theirs]
        self.ours |= dict.fromkeys(changes)
        return changes

    def disclaim(self) -> None:
        """What has changed since our last call is not ours."""
        self._theirs.update(place for place in self.changes() if place not in self.ours)

    def rewind(self, places: Iterable[Place] | None = None) -> None:
        for place in self.ours if places is None else places:
            place.write(place.saved)

    def rewind_all_but_user_logs(self) -> None:
        self.rewind([place for place in self.ours if place not in self.user_logs])

    def keep(self, places: Iterable[Place]) -> None:
        """Let these changes of ours stand until `close`."""
        for place in places:
            self._kept.append((place, place.saved))
            place.record.saved[place.key] = place.read()

    def close(self) -> None:
        """Put back what is ours. A change that no watch saw counts as ours, unless others were seen at work."""
        if self._is_in_call and sys.exception():  # The call raised, so nobody has said that it is over.
            self.after_call()
        self.before_call()
        unseen = [place for place in self.changes(thorough=True) if place not in self.ours]
        if unseen and not other_threads_run_user_code():
            self.ours |= dict.fromkeys(place for place in unseen if place.record.holder.near or not self._theirs)
        # A module that was adopted has its own mode back already.
        self.user_logs.update(
            each for each in self.ours if each.key == "training" and isinstance(each.owner, nn.Module)
        )
        self.rewind_all_but_user_logs()
        for place, value in reversed(self._kept):
            place.write(value)
        for weights, gradient in self._gradients.items():
            weights.grad = gradient

    # Trial calls.

    def before_write(self, tensor: torch.Tensor) -> None:
        """Copy the weights or the large tensor that this one is a view of."""
        if size_of(tensor) is not None:
            holders = self._by_storage.pop(tensor.untyped_storage().data_ptr(), [])
            self._records += [record_of(holder._replace(near=False)) for holder in holders]

    def before_backward(self) -> None:
        """A policy that plans by gradients would add to those that training has gathered."""
        for weights in (holder.contents for holder in self._uncopied):
            if isinstance(weights, nn.Parameter) and weights not in self._gradients:
                self._gradients[weights], weights.grad = weights.grad, None

    def guarding_large_arrays(self, call: Callable[[], T]) -> T:
        """NumPy cannot announce a write. So large arrays are read-only for one try, and copied if that stops it."""
        large = [holder for holder in self._uncopied if _can_be_locked(holder.contents)]
        if not large or other_threads_run_user_code():
            return call()
        try:
            with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
                for holder in large:
                    holder.contents.setflags(write=False)
                    stack.callback(holder.contents.setflags, write=True)
                return call()
        except ValueError as error:
            if "read-only" not in str(error):
                raise
        self.rewind(self.claim())
        self._uncopied = [holder for holder in self._uncopied if not _can_be_locked(holder.contents)]
        self._records += [record_of(holder._replace(near=False)) for holder in large]
        return call()

    @cached_property
    def _by_storage(self) -> dict[int, list[Holder]]:
        found: dict[int, list[Holder]] = {}
        for holder in self._uncopied:
            if isinstance(holder.contents, torch.Tensor):
                found.setdefault(holder.contents.untyped_storage().data_ptr(), []).append(holder)
        return found

    # Play. These two run at every step, so each is one quick comparison while nothing new changes.

    def start_watching(self) -> None:
        self._watch = Watch(self._records, self.ours, self._theirs)

    def before_call(self) -> None:
        self._is_in_call = True
        if (watch := self._watch) is None:
            return
        if watch.sequences:
            self._keep_others_additions(watch)
        if watch.moved():
            self.disclaim()
            self.start_watching()

    def after_call(self) -> list[Place]:
        """The places that this call was the first to change."""
        self._is_in_call = False
        if (watch := self._watch) is None:
            return []
        if watch.sequences:
            watch.measure_sequences()
        if not watch.moved():
            return []
        new = [place for place in self.changes() if place not in self.ours]
        self.ours |= dict.fromkeys(new)
        self._claimed_in_play.update(new)
        if not new:
            for record in watch.rewritten():  # Written with the values that they had.
                record.holder = record.holder._replace(near=False)
        self.start_watching()
        return new

    def _keep_others_additions(self, watch: Watch) -> None:
        for place, added in watch.grown():
            if place in self._claimed_in_play:  # Another thread's writes fell inside our call.
                self.ours.pop(place, None)
                self._theirs.add(place)
            else:
                place.saved.extend(added)


def _can_be_locked(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.flags.owndata and array.flags.writeable


def other_threads_run_user_code() -> bool:
    for thread, innermost in sys._current_frames().items():
        frame = None if thread == threading.get_ident() else innermost
        while frame is not None:
            if is_users(frame.f_globals.get("__name__")):
                return True
            frame = frame.f_back
    return False
