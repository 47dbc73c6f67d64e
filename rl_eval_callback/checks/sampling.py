"""Does the policy sample, though it was asked to be deterministic?"""

from collections.abc import Callable
from functools import partial
from itertools import count

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.action_spaces import HIGHEST_SCORE
from rl_eval_callback.policies.plan import Plan
from rl_eval_callback.policies.signature import BySignature
from rl_eval_callback.policies.trials import Trials, agree
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act


def sampling(evidence: Evidence) -> Finding | None:
    trials = evidence.trials
    if not (trials.plan.draws and trials.plan.reader.deterministic):
        return None
    return None if agree(trials.first.actions, trials.call_fresh(seed=1).actions) else _samples(trials.plan)


def with_second_draws(act: Act, trials: Trials, report: Callable[[Finding | None], None]) -> Act:
    """Wrap `act`, so that each step is also answered with other noise.

    One trial is not enough, since a confident policy agrees with itself nearly every time.
    """
    calls = count(1)

    def checked(step: Step) -> Actions:
        redrawn = trials.call_aside(step, partial(trials.copy.seed, next(calls)))
        actions = act(step)
        report(None if agree(redrawn, actions) else _samples(trials.plan))
        return actions

    return checked


def _samples(plan: Plan) -> Finding:
    if plan.reading.description == HIGHEST_SCORE:
        advice = (
            "Switch its noise off when `self.training` is false. Or, to score it with the noise, return "
            "`scores.argmax(-1)` and pass `deterministic=False`."
        )
    else:
        advice = (
            "Name its deterministic method in `policy`, return the distribution or the logits instead of a sample, or "
            "pass `deterministic=False` to score the sampling."
        )
    parameters = plan.convention.parameters if isinstance(plan.convention, BySignature) else {}
    filled = getattr(plan.convention, "keywords", {})
    if flags := [name for name, each in parameters.items() if isinstance(each.default, bool) and name not in filled]:
        advice = (
            f"We do not set {' or '.join(f'`{name}`' for name in flags)}. Write a method that calls it as your own "
            "evaluation does, and name that in `policy`. If that samples too, as a planner may, also pass "
            "`deterministic=False`."
        )
    return Finding(
        "two_ways_to_act", f"{plan.convention.description} samples its actions. {advice}", always_refuses=True
    )
