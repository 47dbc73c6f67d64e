"""Which of the data has been learned during a fit, and the entries that a checkpoint holds of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch import nn

from rl_eval_callback.checkpoints.data.encoding import Encoder
from rl_eval_callback.checkpoints.data.measuring import LIMIT, PLAIN, Measure
from rl_eval_callback.checkpoints.learned.finding import Datum, Found
from rl_eval_callback.checkpoints.learned.target import Part
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.walking.holders import View

Entry: TypeAlias = Mapping[str, Any]
"""Of one place. `docs/architecture.md` gives its keys."""

_untrained: WeakKeyDictionary[nn.Module, dict[Part, dict[str, Entry]]] = WeakKeyDictionary()


def untrained(module: nn.Module | None, part: Part) -> dict[str, Entry]:
    """What the module held before a fit or a restore in this process changed it. Add to it.

    A second fit needs it to go on storing what the first has learned, and an early checkpoint to take that back.
    """
    return {} if module is None else _untrained.setdefault(module, {}).setdefault(part, {})


def entries_for(data: Mapping[str, Datum], encoder: Encoder) -> dict[str, dict[str, Any]]:
    """The smallest get their `value` first, up to the limit. Of the others, only the digest is kept."""
    entries = {path: dict[str, Any](digest=datum.measure.digest) for path, datum in data.items()}
    room = LIMIT
    for path, datum in sorted(data.items(), key=lambda item: (not item[1].place.is_read, item[1].measure.size)):
        if datum.measure.size <= room:
            room -= datum.measure.size
            entries[path]["value"] = encoder(datum.value)
    return entries


class Capture:
    """Follows the policy's or the normalizer's data through one fit."""

    def __init__(self, module: nn.Module, part: Part, at_first: Found) -> None:
        """`at_first` is from before the module's `setup`."""
        self._part, self._untrained = part, untrained(module, part)
        self._original: dict[int, object] = {}
        """The arrays and containers that it had before training. They are held, so that their identities stay."""
        self._note_objects(at_first)
        self._first = entries_for(at_first.data, Encoder(self._original)) | self._untrained
        self._initial: dict[str, int] = {}

    def note_start_of_training(self, found: Found, resumed: Mapping[str, Entry]) -> None:
        self._note_objects(found)
        self._initial = found.digests() | {path: each.get("initial", -1) for path, each in resumed.items()}

    def changed(self, found: Found) -> dict[str, Datum]:
        """Since the fit began. It also notes what they were before."""
        changed = {path: datum for path, datum in found.data.items() if self._has_changed(path, datum.measure)}
        for path in changed.keys() - self._untrained.keys():
            self._untrained[path] = self._first.get(path, {})
        return changed

    def entries(self, found: Found, replacements: Replacements) -> dict[str, Entry]:
        changed = self.changed(found)
        if self._part == "policy":
            kept, incomplete = _read_with_companions(changed, found)
        else:
            kept, incomplete = {**dict(_constants(found)), **changed}, set()
        entries = entries_for(kept, Encoder(self._original, replacements))
        for path, (place, value, measure) in kept.items():
            # A whole number may count the entries of a buffer that a resume does not get back.
            may_count = type(value) is int and id(place.owner) in incomplete
            # What a hook has made and training has not changed is a setting, unless it has arrays, as statistics do.
            is_new = not self._first.get(path)
            is_setting = is_new and self._initial.get(path) == measure.digest and not measure.has_array
            entries[path]["resumes"] = path in changed and not is_setting and not may_count
            entries[path] |= {"initial": self._initial[path]} if path in self._initial else {}
        is_missed = {path for path in changed.keys() & kept.keys() if kept[path].place.is_read}
        return {path: each for path, each in entries.items() if "value" in each or path in is_missed}

    def _has_changed(self, path: str, measure: Measure) -> bool:
        return self._first.get(path, {}).get("digest") != measure.digest

    def _note_objects(self, found: Found) -> None:
        waiting = [datum.value for datum in found.data.values() if datum.measure.size <= LIMIT]
        while waiting:
            if type(value := waiting.pop()) not in PLAIN and id(value) not in self._original:
                self._original[id(value)] = value
                waiting += (
                    value.values() if hasattr(value, "keys") else value if isinstance(value, list | tuple) else ()
                )


def _constants(found: Found) -> Iterator[tuple[str, Datum]]:
    """A normalizer's numbers are stored even if they never change, since it may have been built from a dataset."""
    for path, datum in found.data.items():
        is_global = isinstance(table := datum.place.table, View) and isinstance(table.source, dict)
        is_numeric = type(datum.value) not in (str, bool, type(None))
        if datum.measure.has_array or (is_numeric and not is_global):
            yield path, datum


def _read_with_companions(changed: Mapping[str, Datum], found: Found) -> tuple[dict[str, Datum], set[int]]:
    """What the policy reads, with the rest of each object of statistics; and the objects that are kept only in part.

    An update needs the count or the sums beside a mean. Something larger than all that is read is no such companion.
    """
    kept = {path: datum for path, datum in changed.items() if datum.place.is_read}
    largest, unread = defaultdict[int, int](int), defaultdict[int, dict[str, Datum]](dict)
    for path, datum in changed.items():
        if path in kept:
            largest[id(datum.place.owner)] = max(largest[id(datum.place.owner)], datum.measure.numbers, 1)
        else:
            unread[id(datum.place.owner)][path] = datum
    incomplete = set(found.bulky)
    for owner, companions in unread.items():
        if any(each.measure.numbers > largest[owner] for each in companions.values()):
            incomplete.add(owner)
        elif owner not in incomplete and owner not in found.composite:
            kept |= companions
    return kept, incomplete
