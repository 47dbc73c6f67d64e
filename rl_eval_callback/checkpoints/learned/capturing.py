"""Which of the data has been learned during a fit, and the entries that a checkpoint holds of it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch import nn

from rl_eval_callback.checkpoints.data.encoding import Encoder
from rl_eval_callback.checkpoints.data.measuring import LIMIT, PLAIN
from rl_eval_callback.checkpoints.learned.finding import Datum, Found
from rl_eval_callback.checkpoints.learned.owners import is_training_module
from rl_eval_callback.checkpoints.learned.places import Place
from rl_eval_callback.checkpoints.learned.resume_rules import ALWAYS, when_it_resumes, with_what_training_needs
from rl_eval_callback.checkpoints.learned.target import Part
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.walking.holders import View

Entry: TypeAlias = Mapping[str, Any]
"""What a checkpoint holds of one place. `docs/checkpoints.md` gives its keys."""
ABSENT_ENTRY: Entry = {"digest": None, "resumes": ALWAYS}
"""The entry for an attribute that the module did not have."""

_untrained: WeakKeyDictionary[nn.Module, dict[Part, dict[str, Entry]]] = WeakKeyDictionary()


def untrained(module: nn.Module | None, part: Part) -> dict[str, Entry]:
    """The table of what the module held before a fit or a restore in this process changed it. Callers add to it.

    A second fit needs it to go on storing what the first has learned, and an early checkpoint to take that back.
    """
    return {} if module is None else _untrained.setdefault(module, {}).setdefault(part, {})


def entries_for(data: Mapping[str, Datum], encoder: Encoder) -> dict[str, dict[str, Any]]:
    """Make an entry for each datum.

    The smallest get their `value` first, up to the limit. The others, and hparams, get only their digest.
    """
    entries = {path: dict[str, Any](digest=datum.measure.digest) for path, datum in data.items()}
    room = LIMIT
    for path, datum in sorted(data.items(), key=lambda item: (not item[1].place.is_read, item[1].measure.size)):
        if datum.measure.size <= room and not datum.place.is_hparam:
            room -= datum.measure.size
            entries[path]["value"] = encoder(datum.value)
    return entries


class Capture:
    """Follows the policy's or the normalizer's data through one fit."""

    def __init__(self, module: nn.Module, part: Part, at_first: Found) -> None:
        """`at_first` is the data from before the module's `setup`."""
        self._part, self._untrained = part, untrained(module, part)
        self._original: dict[int, object] = {}
        """The arrays and containers that it had before training. They are held, so that their identities stay."""
        self._note_objects(at_first)
        self.first = entries_for(at_first.data, Encoder(self._original)) | self._untrained
        self._initial: dict[str, int] | None = None

    def note_start_of_training(self, found: Found, resumed: Mapping[str, Entry]) -> None:
        self._note_objects(found)
        self._initial = found.digests() | {path: each.get("initial", -1) for path, each in resumed.items()}

    def note_changes(self, found: Found) -> dict[str, Datum]:
        """Return the data that has changed since the fit began, and note in `untrained` what it was before."""
        changed = {
            path: datum for path, datum in found.data.items() if datum.measure.digest != self._first_digest(path)
        }
        for path in changed.keys() - self._untrained.keys():
            is_made_by_training = self._initial is not None and path not in self._initial
            self._untrained[path] = self.first.get(path, ABSENT_ENTRY if is_made_by_training else {})
        return changed

    def entries(self, found: Found, replacements: Replacements) -> dict[str, Entry]:
        """The entries that a checkpoint saved now holds of this part."""
        changed, initial = self.note_changes(found), self._initial or {}
        if self._part == "policy":
            kept, with_buffer = with_what_training_needs(changed, found.with_buffer)
        else:
            kept, with_buffer = {**dict(_constants(found)), **changed}, found.with_buffer
        kept = {path: each for path, each in kept.items() if _may_be_stored(each.place)}
        entries = entries_for(kept, Encoder(self._original, replacements))
        for path, datum in kept.items():
            resumes = when_it_resumes(datum, self._first_digest(path), initial.get(path), with_buffer)
            entries[path] |= {"resumes": resumes} | ({"initial": initial[path]} if path in initial else {})
        is_missed = {path for path in changed.keys() & kept.keys() if kept[path].place.is_read}
        return {path: each for path, each in entries.items() if "value" in each or path in is_missed}

    def _first_digest(self, path: str) -> int | None:
        return self.first.get(path, {}).get("digest")

    def _note_objects(self, found: Found) -> None:
        waiting = [each.value for each in found.data.values() if each.measure.size <= LIMIT and each.place.is_writable]
        while waiting:
            if type(value := waiting.pop()) not in PLAIN and id(value) not in self._original:
                self._original[id(value)] = value
                waiting += (
                    value.values() if hasattr(value, "keys") else value if isinstance(value, list | tuple) else ()
                )


def _constants(found: Found) -> Iterator[tuple[str, Datum]]:
    """A normalizer's numbers, which are stored even if they never change, since they may come from a dataset."""
    for path, datum in found.data.items():
        is_global = isinstance(table := datum.place.table, View) and isinstance(table.source, dict)
        is_numeric = type(datum.value) not in (str, bool, type(None))
        if datum.measure.has_array or (is_numeric and not is_global):
            yield path, datum


def _may_be_stored(place: Place) -> bool:
    if is_training_module(place.owner):  # It may also hold a name that is only a text in the policy's code.
        return place.is_read or place.is_of_statistics
    return place.is_writable or place.is_hparam
