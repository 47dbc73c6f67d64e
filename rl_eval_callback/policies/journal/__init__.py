"""The journal: what our calls have changed in a private copy, so that each trial and each round starts alike."""

from collections.abc import Callable, Iterable

import torch

from rl_eval_callback.policies.copying.tensors import address_of
from rl_eval_callback.policies.journal.records import Place, Record, record_of, size_of
from rl_eval_callback.policies.journal.watch import Watch
from rl_eval_callback.support.trees import ARRAYS
from rl_eval_callback.support.walking.holders import Holder


class Journal:
    """Keeps a `Record` of each holder as it was when added. A `Place` is one thing in it that a call can change."""

    def __init__(
        self, holders: Iterable[Holder] = (), is_saved_late: Callable[[Holder], bool] = lambda _: False
    ) -> None:
        """A tensor that `is_saved_late`, as weights are, is recorded only once `before_write` is called for it."""
        self.written: dict[Place, None] = {}
        """The places that our calls have been seen to change."""
        self._is_saved_late = is_saved_late
        self._records: list[Record] = []
        self._unsaved: list[Holder] = []
        self._unsaved_at: dict[int, list[Holder]] = {}
        self._kept: list[tuple[Place, object]] = []
        self._seen: set[int] = set()
        self.add(holders)

    def add(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            if id(holder.contents) not in self._seen:
                self._seen.add(id(holder.contents))
                if self._is_saved_late(holder):
                    self._unsaved.append(holder)
                elif _can_change(holder.contents):
                    self._records.append(record_of(holder))

    def before_write(self, tensor: torch.Tensor) -> None:
        """Record the tensors that share this one's memory."""
        while self._unsaved:
            if _can_change((holder := self._unsaved.pop()).contents):
                self._unsaved_at.setdefault(address_of(holder.contents), []).append(holder)
        self._records += [record_of(each._replace(near=False)) for each in self._unsaved_at.pop(address_of(tensor), ())]

    def changes(self, thorough: bool = False) -> list[Place]:
        """The places that differ from their record. Long containers get only a quick test, unless `thorough`."""
        records = (record for record in self._records if thorough or not record.is_long_and_looks_unchanged())
        return [Place(record, key) for record in records for key in record.changed_keys()]

    def note_changes(self, thorough: bool = False) -> list[Place]:
        """Add the `changes` to `written`, and give them. Call it after each call of ours."""
        changes = self.changes(thorough)
        self.written |= dict.fromkeys(changes)
        return changes

    def rewind(self, places: Iterable[Place] | None = None) -> None:
        for place in self.written if places is None else places:
            place.write(place.saved)

    def keep(self, places: Iterable[Place]) -> None:
        """Let these changes stand from now on."""
        for place in places:
            self._kept.append((place, place.saved))
            place.record.saved[place.key] = place.read()
            self.written.pop(place, None)

    def restore(self, is_wanted: Callable[[Holder], bool]) -> None:
        """Put these holders back as they were added."""
        for record in self._records:
            if is_wanted(record.holder):
                self.rewind(Place(record, key) for key in record.changed_keys())
        for place, value in reversed(self._kept):
            if is_wanted(place.record.holder):
                place.write(value)

    def start_watching(self) -> None:
        self._watch = Watch(self._records, self.written)

    def note_new_writes(self) -> list[Place]:
        """Add the places that the last call was the first to change to `written`, and give them.

        While there are none, this is one quick comparison.
        """
        if not self._watch.poll():
            return []
        new = [place for place in self.changes() if place not in self.written]
        self.written |= dict.fromkeys(new)
        if not new:
            for record in self._watch.rewritten():  # Written with the values that they had.
                record.holder = record.holder._replace(near=False)
        self.start_watching()
        return new


def _can_change(contents: object) -> bool:
    if not isinstance(contents, ARRAYS):
        return True
    return size_of(contents) is not None and (isinstance(contents, torch.Tensor) or contents.flags.writeable)
