"""The data in a policy's or a normalizer's places, at one moment."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from rl_eval_callback.checkpoints.data.measuring import Measure, NotData, is_container, measure
from rl_eval_callback.checkpoints.learned.owners import SMALL, is_training_module, may_be_a_buffer, state_tensors
from rl_eval_callback.checkpoints.learned.places import Place, Places
from rl_eval_callback.checkpoints.learned.target import Part, Target
from rl_eval_callback.policies.copying.tensors import address_of
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.policies.memory_names import MemoryName, memory_name
from rl_eval_callback.support import trees

_DEEPEST = 8


class Datum(NamedTuple):
    """The value in one place, with its measure."""

    place: Place
    value: Any
    measure: Measure


class Found(NamedTuple):
    data: dict[str, Datum]
    with_buffer: set[int]
    """The identities of the objects that also hold what may be a replay buffer, which is not stored."""
    unwritable: dict[str, Datum]
    """What the code reads where a restore never writes, as in a class or in a library's globals."""
    places: Places | None = None
    """None if there is no such part to call."""

    def digests(self, only_read: bool = False) -> dict[str, int]:
        return {path: each.measure.digest for path, each in self.data.items() if each.place.is_read or not only_read}


def data_of(target: Target, part: Part, memory: Collection[MemoryName] = ()) -> Found:
    """Find the data that a part's code reads, and what lies beside that, such as a count that only an update reads.

    While the part does not exist, nothing is found. The evaluation is the one to report that.
    """
    try:
        places = target.places(part)
    except Exception:
        places = None
    if places is None:
        return Found({}, set(), {})
    return _Finder(places, target.module, part, memory if part == "policy" else ()).found()


def is_memory(place: Place, memory: Collection[MemoryName]) -> bool:
    owner, name = memory_name(place.owner, place.path)
    return (owner, name) in memory or (place.owner is None and any(name == each for _, each in memory))


class _Finder:
    def __init__(self, places: Places, module: nn.Module | None, part: Part, memory: Collection[MemoryName]) -> None:
        self._places, self._part, self._memory = places, part, memory
        self._module = module

    def found(self) -> Found:
        found, places = Found({}, set(), {}, self._places), self._places.outermost.values()
        memory = [each for each in places if is_memory(each, self._memory)] if self._memory else []
        found.with_buffer.update(id(each.owner) for each in memory if may_be_a_buffer(each.read()))
        inside_memory = tuple(f"{each.path}{joint}" for each in memory for joint in ".[")
        for place in places:
            if place.path.startswith(inside_memory) or trees.is_tensordict(place.owner):  # That is stored as a whole.
                continue
            is_aside = not (place.is_read or place.is_of_statistics) and place.owner is not None
            is_of_the_policy = self._part == "policy" or is_training_module(place.owner)
            if is_aside and is_of_the_policy and may_be_a_buffer(place.read(), is_training_module(place.owner)):
                found.with_buffer.add(id(place.owner))
            elif place.is_writable or (place.is_hparam and place.is_read) or (is_aside and is_container(place.read())):
                found.data.update((datum.place.path, datum) for datum in self._data_at(place))
            elif place.is_read:
                found.unwritable.update((datum.place.path, datum) for datum in self._data_at(place))
        return found

    def _data_at(self, place: Place) -> Iterator[Datum]:
        """The place's whole value or, if that holds other things too, those of its entries that are data."""
        if self._memory and is_memory(place, self._memory):
            return
        value = place.read()
        if not any(each.startswith(f"{memory_name(place.owner, place.path)[1]}[") for _, each in self._memory):
            with suppress(NotData):
                yield Datum(place, value, measure(value, self._is_left_to_lightning))
                return
        if place.is_read and value in self._places and place.path.count("[") < _DEEPEST:
            for inner in place.inside():
                yield from self._data_at(inner)

    def _is_left_to_lightning(self, array: Any) -> bool:
        """Whether the state dict holds this array, so that we need not store it.

        A normalizer's statistics are stored in any case, so that one can be filled without its module.
        """
        if not isinstance(array, torch.Tensor):
            return False
        if id(array) not in self._in_state_dict:
            return address_of(array) in self._addresses
        is_weights = isinstance(array, nn.Parameter) and (array.requires_grad or (size_of(array) or 0) > SMALL)
        return is_weights or self._part == "policy"

    @cached_property
    def _in_state_dict(self) -> dict[int, torch.Tensor]:
        return {id(each): each for each in state_tensors(self._module)}

    @cached_property
    def _addresses(self) -> set[int]:
        return {address_of(each) for each in self._in_state_dict.values() if size_of(each)} - {0}
