"""Does what the policy answers depend on its earlier calls, and can that be blanked for each episode?

What a call changes is scratch if it never changes an answer, memory if `reset()` blanks it, and otherwise statistics
or a reason to refuse.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import replace

from rl_eval_callback.checks import freezing
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.policies import resetting
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.trials import Trials, agree, disturbed
from rl_eval_callback.support.trees import ARRAYS

_BLANK_IT = (
    "Give it a `reset()` method without arguments that blanks that state, or subclass `Actor`, or pass a function "
    "`policy(obs, state) -> (action, state)`, whose `state` is None at the start."
)


def check_memory(trials: Trials, checks: Checks) -> bool:
    """Pins statistics and finds resets. False if there is memory that we have to let run."""
    pipeline = trials.pipeline
    if freezing.freeze_normalizer(trials, checks):
        trials.first = trials.fresh()
    if not pipeline.remembers and (owners := resetting.owners_written_once(trials)):
        if not resetting.use_resets(trials, owners):
            refuse(trials, checks, [])
        trials.first = trials.fresh()
    if not _leaks(trials):
        return True
    if freezing.freeze_inside_policy(trials, checks):
        trials.first = trials.fresh()
        if not _leaks(trials):
            return True
    state = unpinned(trials)
    # The outermost `reset()` may serve something else, and leave the memory to that of a part.
    parts = [place.owner for place in state if resetting.has_reset(place.owner)]
    for owners in (resetting.owners_with_reset(pipeline.agent, state), parts):
        if resetting.use_resets(trials, owners):
            trials.first = trials.fresh()
            if not _leaks(trials):
                return True
    if not state:
        raise EvalError(
            f"{pipeline.convention.description} gives different actions for the same observations. If it samples, name "
            f"its deterministic method in `policy`. If it has a memory: {_BLANK_IT}"
        )
    refuse(trials, checks, state)
    return False


def may_be_users_log(place: Place) -> bool:
    """A list, a set or a count that the user's function closes over is the user's, and not the policy's own."""
    return place.is_loose and not isinstance(place.saved, ARRAYS) and not isinstance(place.record.contents, deque)


def user_logs(trials: Trials) -> list[Place]:
    """For a policy whose memory, if it has any, is blanked. What blanking it touches is memory, unless that grows."""
    pipeline, places = trials.pipeline, list(filter(may_be_users_log, unpinned(trials)))
    if not places or not pipeline.remembers:
        return places
    trials.fresh()
    before = [place.read() for place in places]
    if pipeline.resets or isinstance(pipeline.convention, ExplicitActor):
        pipeline.reset()
    else:
        trials.call()
    trials.journal.claim()
    is_untouched = pipeline.convention.state is None
    return [
        place
        for place, value in zip(places, before, strict=True)
        if (is_untouched and place.holds(value)) or _size(place.read()) > _size(value)
    ]


def _size(value: object) -> float:
    if isinstance(value, list):
        return len(value)
    return value if isinstance(value, int) else math.nan


def unpinned(trials: Trials) -> list[Place]:
    return [place for place in trials.journal.ours if place not in trials.pipeline.pinned]


def counts_calls(places: list[Place]) -> bool:
    """Whether they may matter only after some more calls, as a counter or a queue does."""
    values = (place.read() for place in places)
    return any(isinstance(value, int | float | list) or getattr(value, "shape", None) in ((), (1,)) for value in values)


def refuse(trials: Trials, checks: Checks, places: list[Place]) -> None:
    pipeline = trials.pipeline
    reasons = list(trials.unblanked.values())
    if pipeline.resets:
        reasons.append("its `reset()` does not blank all of it")
    where = f" in {freezing.names_of(places)}" if places else ""
    checks.fail(
        "memory",
        f"{pipeline.convention.description} keeps state between calls{where}, so what it answers depends on its "
        f"earlier calls{''.join(f', and {reason}' for reason in reasons)}. {_BLANK_IT} If that "
        "state is a normalizer's statistics, name the normalizer in `normalizer`.",
    )


def _leaks(trials: Trials) -> bool:
    """Whether the first answer changes with what came before the round."""
    expected = trials.first.actions_and_scores()
    if not trials.first.changes:
        return not agree(trials.call().actions_and_scores(), expected)
    trials.journal.rewind()
    # Uneven gaps, so that a counter which holds an action for some steps is met at each of its phases.
    for gap in (1, 2, 3, 4):
        other = trials.observing(disturbed(1000 * (-1) ** gap))  # Both signs, for a memory of the largest so far.
        for time in range(gap):
            for step in (other, trials.step):
                with suppress(Exception):  # The policy need not bear an observation that we made up.
                    trials.call(replace(step, time=step.time + time), reset=time == 0)
                    break
        with suppress(Exception):
            if not agree(trials.call().actions_and_scores(), expected):
                return True
        if gap > 1 and not counts_calls(unpinned(trials)):
            break
    return False
