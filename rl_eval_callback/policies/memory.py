"""Find out whether the policy's answer depends on its earlier calls.

What a call changes in the copy is scratch if it never changes an answer. Otherwise it is statistics, which are held
still, or memory, which `reset()` has to blank.
"""

from contextlib import suppress
from dataclasses import replace

from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.trials import Trials, disturbed


def probe_memory(trials: Trials) -> bool:
    """Make other calls and reset, and say whether the answer to the first observations has changed."""
    expected = trials.first
    if not expected.changes:
        # Only state outside Python, or the hardware's rounding, can then make a difference.
        return not trials.call().is_like(expected, 3e-2 if expected.is_coarse else 1e-4)
    trials.journal.rewind()
    # Uneven gaps, so that a counter which holds an action for some steps is met at each of its phases.
    for gap in (1, 2, 3, 4):
        other = trials.observing(disturbed(1000 * (-1) ** gap))  # Both signs, for a memory of the largest so far.
        for time in range(gap):
            for step in (other, trials.step):
                with suppress(Exception):  # The policy may reject an observation that we made up.
                    trials.call(replace(step, time=step.time + time), reset=time == 0)
                    break
        with suppress(Exception):
            if not trials.call().is_like(expected):
                return True
        if gap > 1 and not counts_calls(trials.state()):
            break
    return False


def counts_calls(places: list[Place]) -> bool:
    """Whether these places may hold a counter or a queue, which matters only after some more calls."""
    values = (place.read() for place in places)
    return any(isinstance(value, int | float | list) or getattr(value, "shape", None) in ((), (1,)) for value in values)


def probe_logs(trials: Trials) -> list[Place]:
    """Find the user's lists and sets that the policy only logs to. Any memory must be blanked by `reset()`.

    A place that the reset touches is memory and no log, unless it grows.
    """
    plan, places = trials.plan, list(filter(trials.copy.may_be_users_log, trials.state()))
    if not places or not plan.remembers:
        return places
    trials.call_fresh()
    before = [place.read() for place in places]
    if plan.resets or isinstance(plan.convention, ExplicitActor):
        plan.reset()
    else:
        trials.call()
    trials.journal.note_changes()
    is_untouched = plan.convention.state is None
    return [
        place
        for place, value in zip(places, before, strict=True)
        if (is_untouched and place.holds(value)) or len(place.read()) > len(value)
    ]
