"""Find the policy's `reset()` methods that blank its memory. Each is tried on a copy that is then thrown away.

One is used only if calls then write to what it has blanked. So one that clears a learned table is left alone.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.policies import freezing, memory
from rl_eval_callback.policies.agent_copy import AgentCopy
from rl_eval_callback.policies.blocking import envs_blocked
from rl_eval_callback.policies.choosing import choose_way
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.journal.records import Place, names_of
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.support.foreign import is_required, parameters_of
from rl_eval_callback.support.walking.holders import View

Key = tuple[str, str, int]
"""Names one object in every copy: its path, its class, and how many like it came before."""


@dataclass(frozen=True)
class Reset:
    """Calls one object's `reset()`, with training's envs blocked."""

    owner: Any
    copy: AgentCopy

    @property
    def name(self) -> str:
        return f"{type(self.owner).__name__}.reset()"

    def __call__(self) -> None:
        with envs_blocked(self.copy, self.name):
            self.owner.reset()


class Resets:
    """What is known of the `reset()` methods in one policy."""

    def __init__(self, new_trials: Callable[[], Trials], needed: set[Key]) -> None:
        """`new_trials` makes a new copy each time. `needed` is kept between evaluations, and is added to."""
        self._new_trials, self.needed = new_trials, needed
        self._faults: dict[Key, str | None] = {}
        """For each reset that was tried, why it cannot be used, or None if it works."""

    @property
    def faults(self) -> list[str]:
        return [fault for fault in self._faults.values() if fault is not None]

    def try_first(self) -> Trials:
        """Try the resets from the outermost inwards. Gives the trials of an untouched copy, with the needed ones."""
        while keys := self._outermost_untried(trials := self._new_trials()):
            with trials.copy:
                self._try(trials, keys)
        return self.given_to(trials)

    def given_to(self, trials: Trials, also: Iterable[Key] = ()) -> Trials:
        wanted = self.needed.union(also)
        return trials.revised(resets=tuple(each for key, each in resets_in(trials.copy).items() if key in wanted))

    def spare(self) -> list[Key]:
        """The resets that work, but have not been needed."""
        return [key for key, fault in self._faults.items() if fault is None and key not in self.needed]

    def probe_spares(self, copy: AgentCopy, places: Iterable[Place]) -> list[Key]:
        """Try the unused resets around each place and the policy itself. Gives the outermost that works for each."""
        keys = {id(reset.owner): key for key, reset in resets_in(copy).items() if key not in self.needed}
        chains = [[copy.agent.owner], *(copy.structure.owners_of(place.owner) for place in places)]
        found = (
            next((keys[id(each)] for each in chain if id(each) in keys and self._probe_once(keys[id(each)])), None)
            for chain in chains
        )
        return list(dict.fromkeys(filter(None, found)))

    def probe_behind_faults(self) -> str | None:
        """Run the faulty resets on a throwaway copy, and name any memory that shows afterwards.

        Memory that training has already written may show only once it is blank.
        """
        if not (faulty := [key for key, fault in self._faults.items() if fault is not None]):
            return None
        with (trials := self._new_trials()).copy as copy, suppress(Exception):
            resets = resets_in(copy)
            for key in faulty:
                _probe_fault(resets[key])
            copy.start_from_here()
            trials = freezing.freeze_normalizer(choose_way(self.given_to(trials)).trials).trials
            if memory.probe_memory(trials):
                trials = freezing.freeze_inside_policy(trials).trials
                return names_of(trials.state()) if memory.probe_memory(trials) else None
        return None

    def _outermost_untried(self, trials: Trials) -> list[Key]:
        if isinstance(trials.plan.convention, ExplicitActor):  # It blanks its own parts.
            return []
        resets = resets_in(trials.copy)
        in_force = {key: each.owner for key, each in resets.items() if key in self.needed or key not in self._faults}
        covering = set(map(id, in_force.values()))
        return [
            key
            for key, owner in in_force.items()
            if key not in self.needed and covering.isdisjoint(map(id, trials.copy.structure.owners_of(owner)[:-1]))
        ]

    def _probe_once(self, key: Key) -> bool:
        if key not in self._faults:
            with self._new_trials().copy as copy:
                self._faults[key] = _probe_fault(resets_in(copy)[key])
        return self._faults[key] is None

    def _try(self, trials: Trials, keys: list[Key]) -> None:
        resets = resets_in(trials.copy)
        self._faults |= {key: _probe_fault(resets[key]) for key in keys}
        if not (working := [key for key in keys if self._faults[key] is None]):
            return
        with suppress(Exception):  # The call may need what a reset has cleared.
            self.given_to(trials).plan.reset()
            trials.copy.start_from_here()
            trials = choose_way(trials).trials
            for key in working:
                blanked = run_reset(resets[key], trials.call_fresh().changes)
                if _probe_blanked(trials, resets[key].owner, blanked):
                    self.needed.add(key)


def resets_in(copy: AgentCopy) -> dict[Key, Reset]:
    found, seen = {}, Counter[tuple[str, str]]()
    for path, owner in copy.structure.objects:
        if _has_reset(owner) and not copy.is_normalizers(owner):
            seen[name := (path, type(owner).__qualname__)] += 1
            found[*name, seen[name]] = Reset(owner, copy)
    return found


def run_reset(reset: Reset, places: list[Place]) -> list[Place]:
    """Call the reset. Gives those of the places that it has changed, or has dropped from the policy."""
    values = [place.read() for place in places]
    try:
        with reset.copy.trace():
            reset()
    finally:
        reset.copy.journal.note_changes()
    held = reset.copy.walked_again("policy") if places else ()

    def is_dropped(place: Place) -> bool:
        holder = place.record.holder
        container = holder.owner if holder.is_attributes or isinstance(holder.contents, View) else holder.contents
        return container in reset.copy.structure and container not in held

    return [place for place, value in zip(places, values, strict=True) if not place.holds(value) or is_dropped(place)]


def _probe_blanked(trials: Trials, owner: object, blanked: list[Place]) -> bool:
    """Try whether these places, which a call has written and `reset()` has blanked again, are memory."""
    if blanked and all(place.is_new_entry for place in blanked):  # Reading a table may add the rows that it lacks.
        return memory.probe_memory(trials)
    if blanked and owner is not trials.copy.agent.owner:  # A normalizer's `reset()` would forget what it has learned.
        return not set(blanked) <= set(freezing.probe_statistics(trials))
    return bool(blanked)


def _probe_fault(reset: Reset) -> str | None:
    """Call the reset, and say why it is unusable: it raises, reaches an env or changes the weights. Else None."""
    journal = reset.copy.journal
    earlier = set(journal.changes())
    try:
        run_reset(reset, [])
    except Exception as error:
        return str(error) if isinstance(error, EvalError) else f"{reset.name} raised {quote(error)}"
    changes = (place for place in journal.changes() if place not in earlier)
    return f"{reset.name} changes the weights" if any(map(_holds_weights, changes)) else None


def _holds_weights(place: Place) -> bool:
    values = (
        place.record.contents,
        *(place.saved.parameters() if isinstance(place.saved, nn.Module) else [place.saved]),
    )
    return any(isinstance(value, nn.Parameter) and value.requires_grad for value in values)


def _has_reset(owner: object) -> bool:
    if not hasattr(type(owner), "reset") and "reset" not in getattr(owner, "__dict__", ()):
        return False
    reset = owner.reset  # type: ignore[attr-defined]
    return (
        callable(reset)
        and not isinstance(reset, nn.Module)
        and not any(map(is_required, parameters_of(reset).values()))
    )
