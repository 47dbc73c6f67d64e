"""`TensorDictModule` and TorchRL's actors. Their keys say what they read, and whether they have a memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from rl_eval_callback import trees
from rl_eval_callback.envs.torchrl_transforms import key_of
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a
from rl_eval_callback.policies.call import Call, no_mask
from rl_eval_callback.policies.inputs import Inputs, parameters_of

_IS_INIT, _MASK = ("is_init",), ("action_mask",)


def calls(policy: Any, deterministic: bool) -> list[Call]:
    if not is_a(policy, "TensorDictModuleBase"):
        return []
    name = type(policy).__name__
    _refuse_sequence_mode(policy)
    in_keys = list(map(key_of, policy.in_keys))
    carried = [key[1:] for key in map(key_of, policy.out_keys) if key[0] == "next" and len(key) > 1]
    observed = [key for key in in_keys if key not in (*carried, _IS_INIT, _MASK)]
    takes_mask, marks_starts = _MASK in in_keys, _IS_INIT in in_keys
    interaction = _interaction(deterministic)

    def arrange(observations: Any, inputs: Inputs) -> Any:
        placed = inputs.normalized(observations)
        rows = len(trees.first_leaf(placed))
        if isinstance(placed, Mapping):
            return trees.to_tensordict(placed, rows)
        if len(observed) != 1:
            raise EvalError(
                f"{name} reads the keys {['.'.join(key) for key in observed]}, but the env's observation is one "
                f"array of {trees.describe_sizes(observations)}. Evaluate on an env that gives those keys."
            )
        return trees.to_tensordict({observed[0]: placed}, rows)

    def run(tensordict: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        if mask is not None:
            tensordict.set(_MASK, mask)
        elif takes_mask and tensordict.get(_MASK, None) is None:
            raise no_mask(name, "action_mask")
        if marks_starts:
            device = trees.first_leaf(tensordict).device
            tensordict.set(_IS_INIT, torch.full((len(tensordict), 1), state is None, device=device))
        for key, value in zip(carried, state or (), strict=False):
            tensordict.set(key, value)
        with interaction():
            output = policy(tensordict)
        return output, tuple(output.get(("next", *key)) for key in carried) or None

    description = f"{name}(TensorDict, {'deterministic' if deterministic else 'sampling'})"
    return [Call(description, run, arrange, bool(carried) or marks_starts, takes_mask, (policy,))]


def _interaction(deterministic: bool) -> Callable[[], Any]:
    """`eval()` does not stop these modules from exploring; only this context does."""
    from tensordict.nn import InteractionType, set_interaction_type

    # Where it can, it leaves alone a collector that explores in another thread.
    scope = {"thread_local": True} if "thread_local" in parameters_of(set_interaction_type) else {}
    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    return partial(set_interaction_type, mode, **scope)


def _refuse_sequence_mode(policy: Any) -> None:
    for module in policy.modules():
        if is_a(module, "LSTMModule", "GRUModule") and module.recurrent_mode:
            raise EvalError(
                f"The policy's {type(module).__name__} is in recurrent mode, and would read our rows as steps of one "
                "episode. Leave out `default_recurrent_mode`, and compute the loss under `set_recurrent_mode(True)`."
            )
