"""The rules of a resume: what is stored so that training can go on, and which entries a resume gives back.

Scoring needs only what the policy reads, and gets every entry. A resume also needs what updates those values, such as
the count beside a mean. But it must not get a changed setting back, nor the size of a replay buffer that is empty now.
So each entry has one of four rules under `resumes`, and `restoring.Resumption` follows it.

The rules rest on two facts about a place: `owners.may_be_a_buffer` and `updates.needed_by_updates`.
"""

from collections import defaultdict, deque
from collections.abc import Mapping

from rl_eval_callback.checkpoints.data.measuring import is_container, measure
from rl_eval_callback.checkpoints.learned.finding import Datum
from rl_eval_callback.checkpoints.learned.owners import is_training_module

ALWAYS = "always"
"""Training has changed the value."""
NEVER = "never"
"""The value has not changed, so the user may resume with another."""
UNLESS_SET = "unless set"
"""A hook has set the value and training has left it, so it is given back only if no hook sets it again."""
WITH_ITS_BUFFER = "with its buffer"
"""The value may count the entries of a buffer that is not stored, so it is not given back."""


def when_it_resumes(datum: Datum, first: int | None, initial: int | None, with_buffer: set[int]) -> str:
    """The rule for one value.

    `first` is its digest before the module's `setup`, and `initial` that when training started. `with_buffer` has the
    identities of the objects that hold more than is stored.
    """
    place, value, measured = datum
    if measured.digest == first:
        return NEVER
    if measured.digest == initial:
        return UNLESS_SET
    if id(place.owner) in with_buffer and not place.is_of_statistics and _may_count_entries(value, first):
        return WITH_ITS_BUFFER
    return ALWAYS


def with_what_training_needs(changed: Mapping[str, Datum], with_buffer: set[int]) -> tuple[dict[str, Datum], set[int]]:
    """Choose which of a policy's changed data to store: what it reads, and what updates that.

    An object in which nothing is larger than what is read holds only statistics, and is kept whole. The second result
    is `with_buffer`, plus the objects in which an array or a container has changed and is not kept.
    """
    kept = {path: each for path, each in changed.items() if each.place.is_read or each.place.is_of_statistics}
    largest, rest = defaultdict[int, int](int), defaultdict[int, dict[str, Datum]](dict)
    for path, datum in changed.items():
        if path not in kept:
            rest[id(datum.place.owner)][path] = datum
        elif not is_training_module(datum.place.owner):
            largest[id(datum.place.owner)] = max(largest[id(datum.place.owner)], datum.measure.numbers, 1)
    incomplete = set(with_buffer)
    for owner, data in rest.items():
        if owner not in incomplete and all(0 < each.measure.numbers <= largest[owner] for each in data.values()):
            kept |= data
        elif any(each.measure.has_array or is_container(each.value) for each in data.values()):
            incomplete.add(owner)
    return kept, incomplete


def _may_count_entries(value: object, first: int | None) -> bool:
    """Whether it is like a buffer's size, its `full`, or one of several lists that start empty and grow together."""
    if isinstance(value, list | deque):
        return first == measure([] if isinstance(value, list) else deque()).digest
    return isinstance(value, int)
