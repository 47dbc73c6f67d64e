"""Put a checkpoint's entries back: all at once for scoring, or in step with the module's hooks for a resume."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from rl_eval_callback.checkpoints.data.decoding import Decoder, OwnFactory
from rl_eval_callback.checkpoints.data.encoding import Encoder
from rl_eval_callback.checkpoints.data.measuring import NotData, measure
from rl_eval_callback.checkpoints.learned.capturing import ABSENT_ENTRY, Entry, entries_for, untrained
from rl_eval_callback.checkpoints.learned.finding import Datum, is_memory
from rl_eval_callback.checkpoints.learned.owners import state_tensors
from rl_eval_callback.checkpoints.learned.places import Place, Places
from rl_eval_callback.checkpoints.learned.resume_rules import ALWAYS, UNLESS_SET, WITH_ITS_BUFFER
from rl_eval_callback.checkpoints.learned.target import Part, Target
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.copying.tensors import address_of
from rl_eval_callback.policies.journal.records import WHOLE, size_of
from rl_eval_callback.policies.memory_names import MemoryName
from rl_eval_callback.support.walking.holders import ABSENT


class LeftOut(NamedTuple):
    """The entries that the module did not get, by the reason."""

    unplaced: dict[str, Entry]
    """The module has no place for these."""
    too_large: dict[str, Entry]
    """The checkpoint has only their digest, and the module holds something else."""
    hparams: dict[str, Entry]
    """These are hparams, which we never write, and the module has other values."""
    made_by_a_call: dict[str, Entry]
    """These lie in an object that the policy makes as it runs, so they seldom matter."""

    @classmethod
    def nothing(cls) -> "LeftOut":
        return cls({}, {}, {}, {})

    def add(self, other: "LeftOut") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.update(theirs)


def put_back(target: Target, part: Part, entries: Mapping[str, Entry], memory: Collection[MemoryName] = ()) -> LeftOut:
    """Write the entries into the module. What the module has learned since, in this process, is taken back."""
    writer = _Writer(target, part, memory)
    earlier = writer.write(_earlier_values(target, part, entries))
    left_out = writer.write(entries)
    left_out.hparams.update(earlier.hparams)
    return left_out


class Resumption:
    """Gives one part back what it had learned, around hooks that may restore it, make it, or make it anew."""

    def __init__(
        self,
        target: Target,
        part: Part,
        entries: Mapping[str, Entry],
        first: Mapping[str, Entry],
        memory: Collection[MemoryName],
    ) -> None:
        """Note what the module holds before its `on_load_checkpoint`. `first` is what it held before its `setup`."""
        self._new_writer = partial(_Writer, target, part, memory)
        self.of_a_buffer = {path: each for path, each in entries.items() if each["resumes"] == WITH_ITS_BUFFER}
        entries = {path: each for path, each in entries.items() if each["resumes"] in (ALWAYS, UNLESS_SET)}
        self._entries = _earlier_values(target, part, self.of_a_buffer | entries) | entries
        self._seen = self._digests(self._new_writer())
        self._seen |= {path: first.get(path, {}).get("digest") for path in self._seen if self._is_a_setting(path)}
        self._has_loaded = False

    def give_back(self) -> LeftOut:
        """Write the entries, after a hook. A value that the hook has set stays, unless a new fit starts with it."""
        writer = self._new_writer()
        for path, digest in self._digests(writer).items():
            # Of an object that the hook has made, the settings are the hook's, and the rest is blank.
            before = self._seen.get(path, None if self._is_a_setting(path) or not self._has_loaded else digest)
            is_blank = self._has_loaded and digest == self._entries[path].get("initial")
            if digest != before and not is_blank:
                del self._entries[path]
        left_out = writer.write(self._entries)
        self._seen, self._has_loaded = self._digests(writer), True
        return left_out

    def _is_a_setting(self, path: str) -> bool:
        return self._entries[path].get("resumes") == UNLESS_SET

    def _digests(self, writer: "_Writer") -> dict[str, int | None]:
        places = ((path, writer.find(path, entry)) for path, entry in self._entries.items())
        return {path: _digest(place.read()) for path, place in places if place is not None}


def _earlier_values(target: Target, part: Part, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    earlier = untrained(target.module, part).items()
    return {path: each for path, each in earlier if each and path not in entries}


class _Writer:
    """Writes entries into the places that one part has at this moment."""

    def __init__(self, target: Target, part: Part, memory: Collection[MemoryName]) -> None:
        self._target, self._part, self._memory = target, part, memory if part == "policy" else ()
        self._places = cache(partial(_places_if_any, target, part))

    def find(self, path: str, entry: Entry) -> Place | None:
        places = self._places_for(entry)
        return None if places is None else places.find(path)

    def write(self, entries: Mapping[str, Entry]) -> LeftOut:
        left_out, decoder = LeftOut.nothing(), None
        for path, entry in entries.items():
            places, place = self._places_for(entry), self.find(path, entry)
            if places is None or place is None:
                is_made = places is not None and self._part == "policy" and places.is_made_by_a_call(path)
                (left_out.made_by_a_call if is_made else left_out.unplaced)[path] = entry
            elif _digest(self._value_at(place)) == entry["digest"] or is_memory(place, self._memory):
                continue
            elif entry == ABSENT_ENTRY:
                if place.is_read and place.is_writable and place.key is not WHOLE and not isinstance(place.table, list):
                    place.write(ABSENT)
            elif place.is_hparam:
                left_out.hparams[path] = entry
            elif "value" not in entry:
                left_out.too_large[path] = entry
            else:
                decoder = decoder or Decoder(self._target.accelerator, places.hparams)
                if not (place.is_writable and self._put(place, entry["value"], decoder)):
                    left_out.unplaced[path] = entry
        return left_out

    def _places_for(self, entry: Entry) -> Places | None:
        return self._places(entry.get("from_module", True))

    def _value_at(self, place: Place) -> Any:
        value = place.read()
        return self._target.replacements.get(id(value), value)

    def _put(self, place: Place, encoded: Any, decoder: Decoder) -> bool:
        current = self._value_at(place)
        is_average = current is not place.read()
        if not _may_be_replaced(current):
            return False
        if self._is_view_of_weights(current):
            decoder.protect(current)
        self._remember(place, current)
        if isinstance(encoded, dict) and (is_average or place.key is WHOLE):
            encoded = {**encoded, "in_place": True}
        try:
            with torch.inference_mode(False):  # Lightning validates in it, and a later fit may update these.
                value = decoder(encoded, None if current is ABSENT else current)
        except OwnFactory:
            return False
        except Exception as error:
            raise EvalError(f"What the checkpoint holds for `{place.path}` is damaged. ({error!r})") from error
        if value is current:
            return True
        # A module's tables of weights take nothing but tensors.
        is_of_tensors = isinstance(place.owner, torch.nn.Module) and place.table is place.owner._parameters
        if place.key is WHOLE or is_average or is_of_tensors:
            return False
        place.write(value)
        return True

    def _is_view_of_weights(self, value: object) -> bool:
        """Whether the value shares a weight's memory. A new module's attribute may, as under `spectral_norm`."""
        if not isinstance(value, torch.Tensor) or not (address := address_of(value)):
            return False
        sharing = [each for each in state_tensors(self._target.module) if size_of(each) and address_of(each) == address]
        return bool(sharing) and not any(each is value for each in sharing)

    def _remember(self, place: Place, current: Any) -> None:
        earlier = untrained(self._target.module, self._part)
        if self._target.module is not None and place.path not in earlier:
            earlier[place.path] = ABSENT_ENTRY if current is ABSENT else {}
            with suppress(NotData):
                earlier |= entries_for({place.path: Datum(place, current, measure(current))}, Encoder([id(current)]))


def _may_be_replaced(current: Any) -> bool:
    """Whether the value is data. A stranger's checkpoint must not take away a submodule or a function."""
    return current is ABSENT or isinstance(current, torch.Tensor) or _digest(current) is not None


def _places_if_any(target: Target, part: Part, from_module: bool) -> Places | None:
    with suppress(EvalError):
        return target.places(part, from_module)
    return None


def _digest(value: Any) -> int | None:
    with suppress(NotData):
        return measure(value).digest
    return None
