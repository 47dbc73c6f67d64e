"""`TensorDictModule` and TorchRL's actors. Their keys say what they read, and whether they have a memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import EvalError
from rl_eval_callback.integrations.torchrl.transforms import key_of
from rl_eval_callback.policies.convention import Convention, no_mask
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Policy, is_a, parameters_of
from rl_eval_callback.support.trees import Tree

_IS_INIT, _MASK = ("is_init",), ("action_mask",)


class TensorDictActor(Convention):
    def __init__(self, policy: Policy, deterministic: bool) -> None:
        _refuse_sequence_mode(policy)
        in_keys = list(map(key_of, policy.in_keys))
        self._policy, self._name, self._interaction = policy, type(policy).__name__, _interaction(deterministic)
        self._carried = [key[1:] for key in map(key_of, policy.out_keys) if key[0] == "next" and len(key) > 1]
        self._observed = [key for key in in_keys if key not in (*self._carried, _IS_INIT, _MASK)]
        self.takes_mask, self._marks_starts = _MASK in in_keys, _IS_INIT in in_keys
        self.recurrent, self.entered = bool(self._carried) or self._marks_starts, (policy,)
        self.description = f"{self._name}(TensorDict, {'deterministic' if deterministic else 'sampling'})"

    def act(self, step: Step) -> Any:
        tensordict = self._arrange(step)
        device = trees.first_leaf(tensordict).device
        if self.takes_mask and step.mask is not None:
            tensordict.set(_MASK, torch.as_tensor(step.mask, device=device).bool())
        elif self.takes_mask and tensordict.get(_MASK, None) is None:
            raise no_mask(self._name, "action_mask")
        if self._marks_starts:
            tensordict.set(_IS_INIT, torch.full((len(tensordict), 1), self.state is None, device=device))
        for key, value in zip(self._carried, self.state or (), strict=False):
            tensordict.set(key, value)
        with self._interaction():
            output = self._policy(tensordict)
        self.state = tuple(output.get(("next", *key)) for key in self._carried)
        return output

    def _arrange(self, step: Step) -> Tree:
        placed = self.inputs(step.observation)
        if not isinstance(placed, Mapping) and len(self._observed) != 1:
            raise EvalError(
                f"{self._name} reads the keys {['.'.join(key) for key in self._observed]}, but the env's observation "
                f"is one array of {trees.describe_sizes(step.observation)}. Evaluate on an env that gives those keys."
            )
        return trees.to_tensordict(
            placed if isinstance(placed, Mapping) else {self._observed[0]: placed}, len(step.time)
        )


def _interaction(deterministic: bool) -> Callable[[], Any]:
    """The context that makes these modules deterministic or sampling. `eval()` does not stop them from exploring."""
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
