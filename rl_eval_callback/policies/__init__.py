"""Policy conventions: how each kind of policy is called."""

from collections.abc import Callable
from typing import Any

from rl_eval_callback.foreign import is_a
from rl_eval_callback.isolation.reach import uncompiled
from rl_eval_callback.policies import methods, rsl_rl, sb3, tensordict_modules
from rl_eval_callback.policies.call import Call

# Each gives the calls to try, in order, or none for a policy that is not its own. The last takes everything.
CONVENTIONS: tuple[Callable[[Any, bool], list[Call]], ...] = (
    sb3.calls,
    tensordict_modules.calls,
    rsl_rl.calls,
    methods.calls,
)


def unwrapped(policy: Any) -> Any:
    """Without the wrappers that compile it or that would talk to other ranks."""
    while True:
        inner = policy.module if is_a(policy, "DistributedDataParallel", "_FabricModule") else uncompiled(policy)
        if inner is policy:
            return policy
        policy = inner


def calls_for(policy: Any, deterministic: bool) -> list[Call]:
    return next(calls for convention in CONVENTIONS if (calls := convention(policy, deterministic)))
