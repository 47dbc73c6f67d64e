"""Is it clear how the policy acts, if it has both `forward` and a method such as `select_action`?"""

from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.trying import Evidence


def two_ways(evidence: Evidence) -> Finding | None:
    if evidence.rival is None:
        return None
    methods = [each.description.partition("(")[0] for each in (evidence.trials.plan.convention, evidence.rival)]
    first, second = (name.partition(".")[2] or "forward" for name in methods)
    return Finding(
        "two_ways_to_act",
        f"The policy's `{first}` and `{second}` choose different actions. Name the one that acts in `policy`: add "
        f"{first!r} or {second!r} to its path.",
    )
