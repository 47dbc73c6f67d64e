"""Does one row's action depend on the other rows? A policy written for one observation often mixes them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.plan import UNREAD, Plan, row_of
from rl_eval_callback.policies.rows import alike, probes_for
from rl_eval_callback.policies.trials import Answer, Trials, agree
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree

_STEPS_WITH_MEMORY = 3


def row_mixing(evidence: Evidence) -> Finding | None:
    plan = evidence.trials.plan
    is_erratic = evidence.memory == ""  # Its answers differ anyway, so nothing can be compared.
    if evidence.apart is not None or plan.reader.unbatched or is_erratic:
        return None
    return _finding(plan) if _mixes_rows(evidence.trials) else None


def later_row_mixing(trials: Trials, batches: Sequence[Tree], is_suspect: bool) -> Finding | None:
    """Ask for a first observation's action again, in a batch of another size that holds these later observations.

    That shows a policy that counts the rows, and one that mixes them only when it meets some real value. A suspect
    gets each later observation at either end of the batch, since it may read that row for all.
    """
    plan = trials.plan
    if plan.reader.rows == 1 or plan.draws or plan.remembers:
        return None
    with suppress(Exception):  # It may be tied to the batch's size.
        later = [trees.take(batch, [row]) for batch in reversed(batches) for row in range(2)]
        copies = 3 if 2 + len(later) == plan.reader.rows else 2
        firsts = trials.of_rows(copies).observation
        for turn in range(len(later) if is_suspect and later else 1):
            turned = [*later[turn:], *later[:turn]]
            if _differs_among(trials, trees.concatenate([*turned[:1], firsts, *turned[1:]]), copies + len(later)):
                return _finding(plan)
    return None


def _differs_among(trials: Trials, observations: Tree, rows: int) -> bool:
    """Whether the first observation, which is the second of these, gets another action among them."""
    alone = trials.of_rows(rows)
    if alike(trials.first, 0, among_others := _answer(trials, replace(alone, observation=observations)), 1):
        return False
    among_its_like = _answer(trials, alone)
    whole = _answer(trials, trials.step)  # Anew, since a thread may have changed the weights meanwhile.
    return not alike(among_its_like, 1, among_others, 1) or not _alike_across_sizes(whole, among_its_like)


def _finding(plan: Plan) -> Finding:
    return Finding(
        "row_mixing",
        f"What {plan.convention.description} answers for one observation depends on the others in its batch, as with "
        "`softmax(dim=0)` or `x - x.mean()`. If it is written for one observation, pass `batched=False`.",
    )


def _mixes_rows(trials: Trials) -> bool:
    plan = trials.plan
    rows, draws = plan.reader.rows, plan.draws
    step = trials.step if rows > 1 else trials.of_rows(4)
    mixes = False
    with suppress(Exception):  # It need not bear made-up observations, or more rows.
        mixes = _mixes(trials, step, draws) and not (rows == 1 and _is_right_alone(trials))
        # An axis of another kind, such as an ensemble's, may be as long as the batch by chance.
        mixes = mixes and _mixes(trials, row_of(step, [*range(len(step.time)), -1]), draws)
        if plan.remembers and rows > 1 and not draws and not mixes:  # Its memory may count rows, where it means steps.
            larger = row_of(step, [*range(len(step.time))] * 2)
            mixes = not alike(_answer(trials, step), 0, _answer(trials, larger), 0)
    return mixes


def _mixes(trials: Trials, step: Step, draws: bool) -> bool:
    is_first = step is trials.step and not trials.plan.remembers
    before = trials.first if is_first else _answer(trials, step)
    for probe in probes_for(len(step.time)):
        after = _answer(trials, probe.applied(trials, step))
        if draws and before.generators != after.generators:
            # A first call may draw more. Or the other rows changed how much is drawn, and so the watched ones' noise.
            return is_first and _mixes(trials, replace(step), draws)
        if not all(alike(before, row, after, row) for row in probe.watched):
            return True
    return False


def _answer(trials: Trials, step: Step) -> Answer:
    """The policy's answer, after several steps if it has a memory, since rows that it mixes there show only later."""
    answer = trials.call_fresh(step)
    for time in range(1, _STEPS_WITH_MEMORY if trials.plan.remembers else 1):
        answer = trials.call(replace(step, time=step.time + time), reset=False)
    return answer


def _alike_across_sizes(one: Answer, other: Answer) -> bool:
    """Whether the first rows agree as far as other kernels allow, which may round to half precision.

    That can flip a close choice, so scores decide where there are any.
    """
    actions = len(list(trees.leaves(one.actions.values)))
    ours, theirs = (each.actions_and_scores(0, centred=True) for each in (one, other))
    compared = slice(actions, None) if len(ours) == len(theirs) > actions else slice(actions)
    return agree(ours[compared], theirs[compared], 3e-2)


def _is_right_alone(trials: Trials) -> bool:
    """Whether a batch of one row gets the unbatched answer. The batch axis alone can mislead, as it does a softmax."""
    alone = trials.revised(reader=replace(trials.plan.reader, unbatched=True), reading=UNREAD)
    try:
        return agree(alone.first.actions_and_scores(centred=True), trials.first.actions_and_scores(centred=True), 1e-4)
    except Exception:
        return True
