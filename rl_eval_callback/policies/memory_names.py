"""Name a policy's memory in a way that holds for every copy of it, so that a checkpoint can leave that out."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from rl_eval_callback.policies.journal.records import WHOLE, Place
from rl_eval_callback.policies.trials import Trials, disturbed
from rl_eval_callback.support import trees
from rl_eval_callback.support.walking.holders import ABSENT

MemoryName = tuple[str, str]
"""The class of an object, and one of its attributes, with any subscripts. A variable's class is empty."""

_LAST_NAME = re.compile(r"(\w+)'*((?:\[[^\[\]]*\])*)'*$")


def memory_name(owner: object, path: str) -> MemoryName:
    match = _LAST_NAME.search(path)
    name = match[1] + match[2] if match else path
    is_attribute = owner is not None and match is not None and match.start() > 0
    return (type(owner).__qualname__ if is_attribute else ""), name


def probe_memory_names(trials: Trials, leaks: bool) -> frozenset[MemoryName]:
    """Name the memory: what `reset()` blanks, and what each call writes anew.

    Call it after the episodes, which may show more memory than the trials did. A number that goes on changing, as a
    decaying exploration rate does, is memory only if the policy `leaks`.
    """
    places = trials.state()
    if not places:
        return frozenset()
    found: list[Place] = []
    with suppress(Exception):  # The policy may reject an observation that we made up.
        if trials.plan.remembers:
            found += _run_for_changes(trials, places, trials.plan.reset)
            trials.journal.rewind()
            found += _run_for_changes(trials, places, trials.plan.reset)
            if not leaks:
                drifting = list(filter(_is_number, _run_for_changes(trials, trials.state(), trials.plan.reset)))
                found = [place for place in found if place not in drifting]
        trials.call_fresh()
        other = trials.observing(disturbed(2))
        rewritten = _run_for_changes(trials, trials.state(), lambda: trials.call(other, reset=False))
        # Reading a learned table may add the rows that it lacks.
        found += [place for place in rewritten if not place.is_new_entry and (leaks or not _is_number(place))]
    return frozenset(map(_name_of, found))


def _run_for_changes(trials: Trials, places: Iterable[Place], action: Callable[[], object]) -> list[Place]:
    before = {place: place.read() for place in places}
    action()
    trials.journal.note_changes()
    return [place for place in trials.state() if not _still_holds(place, before.get(place, place.saved))]


def _is_number(place: Place) -> bool:
    return isinstance(place.read(), int | float)


def _still_holds(place: Place, value: object) -> bool:
    """Whether the place has that value, even in another array, as after `self.mean = self.mean.float()`."""
    now = place.read()
    return place.holds(value) or (isinstance(now, trees.ARRAYS) and trees.same(now, value))


def _name_of(place: Place) -> MemoryName:
    """The place's name. A dict whose entries come and go is named as a whole."""
    holder = place.record.holder
    is_whole = place.key is WHOLE or (
        isinstance(holder.contents, dict) and not holder.is_attributes and place.read() is ABSENT
    )
    return memory_name(place.owner, holder.path if is_whole else place.name)
