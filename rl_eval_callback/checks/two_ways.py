"""Which way does the policy act, if it has both `forward` and a method such as `select_action`?"""

from contextlib import nullcontext, suppress
from dataclasses import replace

from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.policies import parameters, resetting
from rl_eval_callback.policies.choosing import Chosen, choose
from rl_eval_callback.policies.trials import Trials, agree
from rl_eval_callback.policies.ways import Way

_SEEDS = range(1, 12)


def choose_way(trials: Trials, checks: Checks) -> Chosen:
    pipeline = trials.pipeline
    ways = pipeline.ways
    working: list[tuple[Way, Chosen]] = []
    failures = []
    for way in ways:
        caller = way.conventions[0].description
        try:
            with resetting.envs_blocked(pipeline.agent, caller) if way.guessed else nullcontext():
                chosen = choose(trials, way)
            parameters.refuse_unreadable(trials)
            working.append((way, chosen))
        except EvalError as error:
            failures.append(error)
    if not working:
        raise _with_hint(trials, ways, failures)
    chosen = _between(trials, checks, working) if len(working) > 1 else working[0][1]
    chosen.use(trials)
    return chosen


def _between(trials: Trials, checks: Checks, working: list[tuple[Way, Chosen]]) -> Chosen:
    """A method wins where they agree, since untrained outputs agree easily. One that samples never does."""
    steady = [chosen for way, chosen in working if not way.guessed or not _samples(trials, chosen)]
    first, *others = steady or [working[0][1]]
    for other in others:
        if not agree(first.answer.actions.values, other.answer.actions.values):
            methods = [each.convention.description.partition("(")[0] for each in (first, other)]
            names = [name.partition(".")[2] or "forward" for name in methods]
            checks.fail(
                "two_ways_to_act",
                f"The policy's `{names[0]}` and `{names[1]}` choose different actions. Name the one that acts: add "
                f"'.{names[0]}' or '.{names[1]}' to `policy`.",
            )
            return first
    # One that draws may explore now and then.
    return next((each for each in (first, *others) if not each.draws), first)


def _samples(trials: Trials, chosen: Chosen) -> bool:
    chosen.use(trials)
    answers = (trials.fresh(seed=seed).actions.values for seed in _SEEDS)
    return chosen.draws and not all(agree(chosen.answer.actions.values, each) for each in answers)


def _with_hint(trials: Trials, ways: list[Way], failures: list[EvalError]) -> EvalError:
    pipeline, message = trials.pipeline, " Also, ".join(map(str, reversed(failures)))
    message += "".join(f" {reason}." for reason in trials.unblanked.values())
    if not pipeline.reader.unbatched:
        pipeline.reader = replace(pipeline.reader, rows=1, unbatched=True)
        single = Trials(pipeline, trials.step, trials.remembering)
        for way in ways:
            with suppress(EvalError), resetting.envs_blocked(pipeline.agent, ""):
                choose(single, way)
                parameters.refuse_unreadable(single)
                message += " It does work on one observation without a batch axis: pass `batched=False`."
                break
    error = EvalError(message)
    error.__cause__ = failures[-1].__cause__
    return error
