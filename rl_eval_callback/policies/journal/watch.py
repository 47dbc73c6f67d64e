"""Tell in about a microsecond whether anything has changed, apart from the places that are known to.

The journal asks after every call of the policy. What is too costly to look at that often, it compares once
at the end.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from rl_eval_callback.policies.journal.records import WHOLE, MappingRecord, Place, Record, SequenceRecord
from rl_eval_callback.support.trees import ARRAYS
from rl_eval_callback.support.walking.holders import ABSENT, entries_of

_SMALL_ARRAY = 1024
_LONG_SEQUENCES = 64
_version = attrgetter("_version")


class Watch:
    def __init__(self, records: list[Record], known: Collection[Place]) -> None:
        quiet = [record for record in records if Place(record, WHOLE) not in known]
        near = [record for record in quiet if record.holder.near]
        mirrors = {record: _mirror(record) for record in near if not isinstance(record.contents, ARRAYS)}
        self._contents, self._mirrors = [record.contents for record in mirrors], list(mirrors.values())
        self._entries = [(record.contents, mirrors[record], key) for record, key in known if record in mirrors]
        self._tensors = [each for each in near if isinstance(each.contents, torch.Tensor)]
        self._tensors = [each for each in self._tensors if not each.contents.is_inference()]
        self._versioned = [record.contents for record in self._tensors]
        self._small = [each.contents for each in near if isinstance(each.contents, np.ndarray)]
        self._small = [array for array in self._small if array.size <= _SMALL_ARRAY]
        far = (record for record in quiet if not record.holder.near and isinstance(record, SequenceRecord))
        self._long = [record.contents for record in far][:_LONG_SEQUENCES]
        self._stamps = self._stamp()

    def poll(self) -> bool:
        """Catch up with the places that are known to change, and say whether anything else has."""
        for contents, mirror, key in self._entries:
            mirror[key] = contents.get(key, ABSENT)
            if mirror[key] is ABSENT:
                del mirror[key]
        try:
            return self._contents != self._mirrors or self._stamps != self._stamp()
        except Exception:  # Two arrays met, so one has taken the other's place.
            return True

    def rewritten(self) -> list[Record]:
        stamps = zip(self._tensors, self._stamps, strict=False)
        return [record for record, version in stamps if record.contents._version != version]

    def _stamp(self) -> list[object]:
        if not self._small and not self._long:
            return list(map(_version, self._versioned))
        return [*map(_version, self._versioned), *map(np.ndarray.tobytes, self._small), *map(len, self._long)]


def _mirror(record: Record) -> Any:
    contents = record.contents
    if isinstance(record, MappingRecord):
        return entries_of(contents)
    return contents.copy() if hasattr(contents, "copy") else contents[:]
