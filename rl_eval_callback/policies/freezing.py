"""Find the statistics that a call of the policy updates, and hold them still."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies.journal.records import WHOLE, Place
from rl_eval_callback.policies.trials import Trials, agree, disturbed
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_a
from rl_eval_callback.support.trees import Array, Tree
from rl_eval_callback.support.walking.kinds import MODULE_INTERNALS
from rl_eval_callback.support.walking.structure import Structure

Respond = Callable[[float], Tree]
"""A function that gives the answer for the first of two rows, with the second disturbed by a factor."""


class Frozen(NamedTuple):
    """The trials of a plan that holds the statistics still."""

    trials: Trials
    hasty: tuple[Place, ...] = ()
    """Statistics that are updated before the answer is made, so that putting them back afterwards is too late."""


def freeze_normalizer(trials: Trials) -> Frozen:
    """Hold the named normalizer still. All that a call changes in it counts as statistics."""
    plan, normalizer = trials.plan, trials.plan.normalizer
    if not isinstance(normalizer, CalledNormalizer) or not trials.first.changes:
        return Frozen(trials)

    def respond(factor: float) -> Tree:
        observation = plan.convention.inputs.selected(trials.step.observation)
        pair = trees.stack([observation] * 2) if plan.reader.unbatched else trees.take(observation, [0, 0])
        return trees.copied(trees.take(normalizer(trees.map_leaves(disturbed(factor, [1]), pair)), 0))

    trials.journal.rewind()
    try:
        respond(1)
        moved = trials.journal.note_changes()
    except Exception:  # It takes something that only the policy makes of the observations.
        trials.journal.note_changes()
        respond, moved = partial(_probe_first_row, trials), []
    moved += [place for place in trials.first.changes if is_normalizers(trials, place) and place not in moved]
    moved = [place for place in moved if not (place.is_loose and not _is_of_fixed_size(place))]  # A log of the user's.
    return _freeze(trials, moved, respond)


def is_normalizers(trials: Trials, place: Place) -> bool:
    """Whether the place is in a named normalizer, other than one that holds the policy as well."""
    normalizer, holder = trials.plan.normalizer, place.record.holder
    if not isinstance(normalizer, CalledNormalizer) or trials.copy.agent.owner in normalizer.structure:
        return False
    return any(holder.contents is each.contents for each in normalizer.structure.holders)


def freeze_inside_policy(trials: Trials) -> Frozen:
    return _freeze(trials, probe_statistics(trials), partial(_probe_first_row, trials))


def probe_statistics(trials: Trials) -> list[Place]:
    """Call the policy on made-up batches, and give the places of its running statistics and their counts.

    Statistics are what changes with the observations, keeps its shape in a larger batch, and holds no observation.
    """
    if trials.plan.reader.unbatched:
        return []
    try:
        (small, observed), (other, _), (large, _) = (_probe_state(trials, *each) for each in ((2, 0), (2, 1), (4, 0)))
    except Exception:  # It is tied to the batch's size.
        return []
    moving = small.keys() & other.keys() & large.keys()
    statistics = [
        place
        for place in small
        if place in moving and not agree(small[place], other[place], 1e-12)
        if small[place].shape == large[place].shape and _is_of_fixed_size(place)
        if _count_changed(place, small[place]) >= _count_changed(place, large[place])
        if not any(np.isin(row, small[place]).all() for row in observed)
    ]
    owners = [place.owner for place in statistics]
    counts = [
        place
        for place in small
        if place in moving and place not in statistics and small[place].size == large[place].size == 1
        if any(place.owner is owner for owner in owners)
        if _is_a_part_without_weights(trials, place.owner) or not agree(small[place], large[place], 1e-12)
    ]
    return statistics + counts


def _freeze(trials: Trials, places: list[Place], respond: Respond) -> Frozen:
    """Hold these places still: by a switch of their own if one works, or else by rewinding them after each call."""
    if not places:
        return Frozen(trials)
    journal, answers = trials.journal, []
    with suppress(Exception):  # The policy may reject an observation that we made up.
        for factor in (1, 1000):
            journal.rewind()
            answers.append(respond(factor))
            journal.note_changes()
        if _switch_off(trials, places, respond, answers[1]):
            return Frozen(trials.revised())
    is_hasty = len(answers) == 2 and not agree(answers[0], answers[1], 1e-7)
    return Frozen(trials.revised(pinned=(*trials.plan.pinned, *places)), tuple(places) if is_hasty else ())


def _probe_first_row(trials: Trials, factor: float) -> Tree:
    return trials.call(trials.observing(disturbed(factor, [1]), trials.of_rows(2))).actions_and_scores(0)


def _switch_off(trials: Trials, places: list[Place], respond: Respond, expected: Tree) -> bool:
    """Try each switch, and keep the first that works. Gives whether one did.

    A switch works if the statistics stay, and the answer is the one that they gave before or after their update.
    """
    journal = trials.journal
    starts = [[place.saved for place in places], [place.read() for place in places]]
    for switch, undo in _switches(trials, places):
        for values in starts:
            journal.rewind()
            with suppress(Exception):
                switch()
                flipped = journal.note_changes()
                for place, value in zip(places, values, strict=True):
                    place.write(value)
                if agree(respond(1000), expected) and all(map(Place.holds, places, values)):
                    journal.keep(flipped)
                    return True
            journal.note_changes()
            undo()
    return False


def _switches(trials: Trials, places: list[Place]) -> Iterator[tuple[Callable[[], object], Callable[[], object]]]:
    """Each boolean or `freeze()` near the statistics, as two functions: one to flip it, and one to undo that.

    The second only has to undo what the journal does not.
    """
    normalizer = trials.plan.normalizer
    if isinstance(normalizer, CalledNormalizer):
        for name, default in normalizer.switches.items():
            yield partial(normalizer.options.__setitem__, name, not default), partial(normalizer.options.pop, name)
    chains = (each.owners_of(place.owner) for place in places for each in trials.copy.structures.values())
    owners: dict[int, Any] = {id(owner): owner for chain in chains for owner in chain[-2:]}
    for owner in owners.values():
        internal = MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if isinstance(value, bool) and name not in internal:
                yield partial(vars(owner).__setitem__, name, not value), tuple
        if callable(getattr(type(owner), "freeze", None)) and _is_a_part_without_weights(trials, owner):
            yield owner.freeze, tuple


def _probe_state(trials: Trials, rows: int, salt: int) -> tuple[dict[Place, Array], list[Array]]:
    """Call the policy on made-up rows, then its `reset()`. Gives the numbers that stay changed, and the rows."""
    generator = np.random.default_rng(salt)

    def invent(leaf: Array) -> Array:
        noise = torch.as_tensor(generator.uniform(1, 2, tuple(leaf.shape)))
        tensor = torch.as_tensor(leaf)
        if tensor.dtype is torch.uint8:
            tensor = ((noise - 1) * 255).to(tensor)
        elif tensor.is_floating_point():
            tensor = ((tensor.abs() + 1) * noise.to(tensor)).to(tensor.dtype)
        return tensor if isinstance(leaf, torch.Tensor) else tensor.numpy()

    step = trials.observing(invent, trials.of_rows(rows))
    trials.call_fresh(step)
    trials.plan.reset()
    observed = [trees.flat_values(leaf[row]) for _, leaf in trees.leaves(step.observation) for row in range(rows)]
    return {place: _numbers_in(place.read()) for place in trials.journal.note_changes()}, observed


def _numbers_in(value: object) -> Array:
    if isinstance(value, int | float | np.generic):
        return trees.flat_values(value)
    structure = Structure({"": value}, through_code=False)
    attributes = (each for _, owner in structure.objects for each in getattr(owner, "__dict__", {}).values())
    items = value if isinstance(value, list | tuple) else attributes
    return trees.flat_values([*structure.arrays(), *(each for each in items if isinstance(each, int | float))])


def _is_of_fixed_size(place: Place) -> bool:
    return place.key is not WHOLE or not isinstance(place.saved, list) or len(place.saved) == len(place.read())


def _count_changed(place: Place, numbers: Array) -> int:
    before = _numbers_in(place.saved)
    return int((before != numbers).sum() if before.shape == numbers.shape else numbers.size)


def _is_a_part_without_weights(trials: Trials, owner: object) -> bool:
    weights = owner.parameters() if isinstance(owner, nn.Module) else ()
    is_whole = owner is None or owner is trials.copy.agent.owner or is_a(owner, "LightningModule")
    return not is_whole and not any(each.requires_grad for each in weights)
