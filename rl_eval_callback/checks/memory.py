"""Does an answer depend on earlier calls, in a way that cannot be reset or frozen?"""

from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.trying import Evidence

_BLANK_IT = (
    "Give it a `reset()` method without arguments that blanks that state, or subclass `Actor`, or name a method of "
    "the form `policy(obs, state) -> (action, state)`, whose `state` is None at the start."
)


def moving_statistics(evidence: Evidence) -> Finding | None:
    if evidence.hasty_statistics:
        return Finding(
            "memory",
            f"The normalizer updates {evidence.hasty_statistics} before it answers, even in eval mode, so it cannot be "
            "frozen. Make it skip the update when `self.training` is false, or give it an `update=False` argument.",
        )
    if evidence.moved_statistics:
        return Finding(
            "memory",
            f"The normalizer updated {evidence.moved_statistics} during the evaluation. Make it skip the update "
            "when `self.training` is false.",
        )
    return None


def unblanked_memory(evidence: Evidence) -> Finding | None:
    plan = evidence.trials.plan
    if evidence.memory is None:
        return None
    if not evidence.memory:
        return Finding(
            "memory",
            f"{plan.convention.description} gives different actions for the same observations. If it samples, name "
            f"its deterministic method in `policy`. If it has a memory: {_BLANK_IT}",
        )
    reasons = [*evidence.resets.faults, *["its `reset()` does not blank all of it"] * bool(plan.resets)]
    return Finding(
        "memory",
        f"{plan.convention.description} keeps state between calls in {evidence.memory}, so what it answers depends on "
        f"its earlier calls{''.join(f', and {reason}' for reason in reasons)}. {_BLANK_IT} If that state is a "
        "normalizer's statistics, name the normalizer in `normalizer`.",
    )


def changed_from_outside(played: Evidence, afterwards: Evidence) -> Finding | None:
    """Find a policy that `on_step` has changed. `afterwards` is from a new copy, made after the episodes."""
    if played.trials.call_fresh().is_like(afterwards.trials.first):
        return None
    return Finding(
        "memory",
        "`on_step` changes what the policy answers, but a copy of the policy is played, which does not see that. "
        "Subclass `Actor`, whose `act` is given each step's `info`.",
    )
