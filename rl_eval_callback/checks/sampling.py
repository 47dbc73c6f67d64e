"""Does the policy sample, though it was asked to be deterministic?"""

from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.action_spaces import HIGHEST_SCORE
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.trials import Trials, agree


def check_sampling(trials: Trials) -> bool:
    """For a policy that draws random numbers. True if each later step has to be checked as well."""
    if _has_an_eval_mode(trials):
        return False
    if not agree(trials.first.actions, trials.fresh(seed=1).actions):
        raise samples(trials.pipeline)
    # A confident or epsilon-greedy policy agrees with itself nearly every time.
    return not trials.pipeline.reading.draws_are_unused


def samples(pipeline: Pipeline) -> EvalError:
    if pipeline.reading.description == HIGHEST_SCORE:
        advice = (
            "Switch its noise off when `self.training` is false. Or, to score it with the noise, return "
            "`scores.argmax(-1)` and pass `deterministic=False`."
        )
    else:
        advice = (
            "Name its deterministic method in `policy`, return the distribution or the logits instead of a sample, or "
            "pass `deterministic=False` to score the sampling."
        )
    return EvalError(f"{pipeline.convention.description} samples its actions. {advice}")


def _has_an_eval_mode(trials: Trials) -> bool:
    """An agent that is no module may have a `training` flag of its own. It is switched off if that ends the draws."""
    owner, journal = trials.pipeline.agent.owner, trials.journal
    if isinstance(owner, nn.Module) or getattr(owner, "__dict__", {}).get("training") is not True:
        return False
    journal.rewind()
    vars(owner)["training"] = False
    flag, answer = journal.claim(), trials.call()
    if trials.has_drawn():
        return False
    journal.keep(flag)
    trials.first = answer
    return True
