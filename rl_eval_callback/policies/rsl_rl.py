"""rsl_rl's models. They read observation groups from a TensorDict, and keep their hidden state inside."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.inputs import Inputs, parameters_of


def calls(policy: Any, deterministic: bool) -> list[Call]:
    if not isinstance(policy, nn.Module) or "stochastic_output" not in parameters_of(policy.forward):
        return []
    model: Any = policy
    name = type(model).__name__
    groups = [*getattr(model, "obs_groups", ()), *getattr(model, "obs_groups_2d", ())]
    recurrent = bool(getattr(model, "is_recurrent", False))

    def arrange(observations: Any, inputs: Inputs) -> Any:
        placed = inputs.normalized(observations)
        if not isinstance(placed, Mapping) and len(groups) == 1:
            placed = {groups[0]: placed}
        if not isinstance(placed, Mapping) or not set(groups) <= set(placed.keys()):
            raise EvalError(
                f"{name} reads the observation groups {groups}, but the env's observation is "
                f"{trees.describe_sizes(observations)}. Evaluate on an env with the same groups as in training."
            )
        return trees.to_tensordict(placed, len(trees.first_leaf(placed)))

    def run(observations: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        if not recurrent:
            return model(observations, stochastic_output=not deterministic), None
        # Outside a policy update, the model ignores its `hidden_state` argument.
        trainings = model.get_hidden_state()
        model.reset(hidden_state=state)
        try:
            return model(observations, stochastic_output=not deterministic), model.get_hidden_state()
        finally:
            model.reset(hidden_state=trainings)

    entered = (model, model.reset, model.get_hidden_state) if recurrent else (model,)
    return [Call(f"{name}(TensorDict, stochastic_output={not deterministic})", run, arrange, recurrent, enters=entered)]
