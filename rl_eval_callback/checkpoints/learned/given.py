"""Digests of what a policy or a normalizer reads and a checkpoint does not store, such as a class attribute.

In a checkpoint without a sample, only these can show that a rebuilt policy was given other values.
"""

from collections.abc import Mapping, Set
from typing import Any

from rl_eval_callback.checkpoints.data.measuring import measure
from rl_eval_callback.checkpoints.learned.finding import Datum, Found
from rl_eval_callback.support.walking.holders import ABSENT, entries_of
from rl_eval_callback.support.walking.structure import MANY


def digests_of_read(found: Found) -> dict[str, int]:
    if found.places is None:
        return {}
    data = found.data | found.unwritable
    return {path: _digest(each, found.places.names) for path, each in data.items() if each.place.is_read}


def given_otherwise(given: Mapping[str, int], parts: list[Found]) -> list[str]:
    """The paths at which these parts have another value than the digest says, or lack an attribute that they name."""
    now = {path: digest for found in parts for path, digest in digests_of_read(found).items()}

    def is_lacking(path: str) -> bool:
        places = (found.places.find(path) for found in parts if found.places is not None)
        empty = (place for place in places if place is not None and place.read() is ABSENT)
        # A class's attribute goes by the path of its first instance, which may be another one now.
        return any(not hasattr(type(place.owner), str(place.key)) for place in empty)

    return [path for path, digest in given.items() if (now[path] != digest if path in now else is_lacking(path))]


def _digest(datum: Datum, names: Set[str]) -> int:
    return measure(_read_part(datum.value, names)).digest if _is_config(datum.value, names) else datum.measure.digest


def _is_config(value: object, names: Set[str]) -> bool:
    """Whether it is a dict that the code reads by the names of its keys."""
    return isinstance(value, dict) and len(value) <= MANY and not names.isdisjoint(value)


def _read_part(value: Any, names: Set[str], is_named: bool = True) -> Any:
    """A config without the texts that no code names, such as the run's name. An object's are left out as well."""
    if not (_is_config(value, names) if is_named else isinstance(value, dict)):
        return value
    return {
        key: _read_part(item, names, key in names)
        for key, item in entries_of(value).items()
        if key in names or not isinstance(item, str)
    }
