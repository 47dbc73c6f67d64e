"""The data in a policy's or a normalizer's places, at one moment."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from rl_eval_callback.checkpoints.data.measuring import Measure, NotData, is_container, measure
from rl_eval_callback.checkpoints.learned.places import Place, Places
from rl_eval_callback.checkpoints.learned.target import Part, Target
from rl_eval_callback.policies.copying.tensors import address_of
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.policies.memory_names import MemoryName, memory_name
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_config, is_env, is_lightnings
from rl_eval_callback.support.walking.kinds import is_transparent
from rl_eval_callback.support.walking.structure import MANY

_SMALL = 2**16
"""In values. A larger frozen parameter is left to the state dict, and a larger array that is not read is no count."""
_DEEPEST = 8


class Datum(NamedTuple):
    place: Place
    value: Any
    measure: Measure


class Found(NamedTuple):
    data: dict[str, Datum]
    bulky: set[int]
    """The identities of the objects that also hold much data which is not read, as a replay buffer does."""
    composite: set[int]
    """Those of the objects that also hold other objects which are not read, as a whole agent does."""
    exists: bool = True
    """Whether there is such a part to call."""

    def digests(self) -> dict[str, int]:
        return {path: datum.measure.digest for path, datum in self.data.items()}


def data_of(target: Target, part: Part, memory: Collection[MemoryName] = ()) -> Found:
    """What its code reads, and what lies beside that, such as the count that only an update reads.

    Nothing, while the part does not exist: the evaluation is the one to report a fault.
    """
    try:
        places = target.places(part)
    except Exception:
        places = None
    if places is None:
        return Found({}, set(), set(), exists=False)
    return _Finder(places, target.module, part, memory if part == "policy" else ()).found()


def is_memory(place: Place, memory: Collection[MemoryName]) -> bool:
    owner, name = memory_name(place.owner, place.path)
    return (owner, name) in memory or (place.owner is None and any(name == each for _, each in memory))


class _Finder:
    def __init__(self, places: Places, module: nn.Module | None, part: Part, memory: Collection[MemoryName]) -> None:
        self._places, self._part, self._memory = places, part, memory
        self._in_state_dict = {id(each): each for each in _state_tensors(module)}

    def found(self) -> Found:
        places = [each for each in self._places.outermost.values() if each.is_writable]
        memory = [each for each in places if is_memory(each, self._memory)] if self._memory else []
        inside_memory = tuple(f"{each.path}{joint}" for each in memory for joint in ".[")
        found = Found({}, set(), set())
        for place in filter(_is_stored_if_changed, places):
            if not place.is_read and self._part == "policy" and _is_bulky(place.read()):
                found.bulky.add(id(place.owner))
            elif not place.path.startswith(inside_memory):
                found.data.update((datum.place.path, datum) for datum in self._data_at(place))
                if not place.is_read and place.path not in found.data and _has_state_of_its_own(place.read()):
                    found.composite.add(id(place.owner))
        return found

    def _data_at(self, place: Place) -> Iterator[Datum]:
        """Its whole value or, if that holds other things too, those of its entries that are data."""
        if self._memory and is_memory(place, self._memory):
            return
        value, (_, name) = place.read(), memory_name(place.owner, place.path)
        if not any(each.startswith(f"{name}[") for _, each in self._memory):
            with suppress(NotData):
                yield Datum(place, value, measure(value, self._is_left_to_lightning))
                return
        if place.is_read and value in self._places and place.path.count("[") < _DEEPEST:
            for inner in place.inside():
                yield from self._data_at(inner)

    def _is_left_to_lightning(self, array: Any) -> bool:
        """A normalizer's statistics are stored in any case, so that one can be filled without its module."""
        if id(array) not in self._in_state_dict:
            return isinstance(array, torch.Tensor) and address_of(array) in self._addresses
        is_weights = isinstance(array, nn.Parameter) and (array.requires_grad or (size_of(array) or 0) > _SMALL)
        return is_weights or self._part == "policy"

    @cached_property
    def _addresses(self) -> set[int]:
        return {address_of(each) for each in self._in_state_dict.values() if size_of(each)} - {0}


def _state_tensors(module: nn.Module | None) -> Iterator[torch.Tensor]:
    for part in () if module is None else module.modules():
        transient = part._non_persistent_buffers_set
        buffers = (each for name, each in part._buffers.items() if name not in transient)
        yield from (each for each in (*part._parameters.values(), *buffers) if each is not None)


def _is_stored_if_changed(place: Place) -> bool:
    """A TensorDict is stored as a whole. A name may also be only a text in the code, or a method of a tensor."""
    return not trees.is_tensordict(place.owner) and (place.is_read or not is_lightnings(place.owner, "LightningModule"))


def _is_bulky(value: Any) -> bool:
    if isinstance(value, trees.ARRAYS):
        return (size_of(value) or 0) > _SMALL
    return is_container(value) and len(value) > MANY


def _has_state_of_its_own(value: Any) -> bool:
    is_object = is_transparent(value) and not callable(value) and not is_config(value)
    return is_object or is_container(value) or is_env(value)
