"""Stable-Baselines3's and sb3-contrib's models and policies, through `predict`."""

from typing import Any

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a
from rl_eval_callback.policies.call import Call, no_mask
from rl_eval_callback.policies.inputs import Inputs, parameters_of

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")


def owner_of(policy: Any) -> Any:
    """The model or policy, also where its `predict` was named; None for anything else."""
    owner = getattr(policy, "__self__", None) if getattr(policy, "__name__", None) == "predict" else policy
    is_sb3 = is_a(owner, "BaseAlgorithm", "BasePolicy") and hasattr(owner, "predict")
    return owner if is_sb3 and any(base.__module__.startswith(_LIBRARIES) for base in type(owner).__mro__) else None


def training_env(policy: Any) -> Any:
    return getattr(owner_of(policy), "env", None)


def without_model(policy: Any) -> Any:
    """A model also holds envs and buffers, and DQN's would explore with the generator that training uses."""
    owner = owner_of(policy)
    return owner.policy if is_a(owner, "BaseAlgorithm") and owner.predict.__module__.startswith(_LIBRARIES) else policy


def calls(policy: Any, deterministic: bool) -> list[Call]:
    owner = owner_of(policy)
    if owner is None:
        return []
    network = getattr(owner, "policy", owner)
    name = f"{type(owner).__name__}.predict"
    if not deterministic and is_a(network, "DQNPolicy", "QRDQNPolicy"):
        raise EvalError(
            f"`deterministic=False` needs a distribution to sample from, and {name} has only Q-values. Leave "
            "`deterministic` at True, or pass a function of the observations that explores."
        )
    takes_mask = "action_masks" in parameters_of(owner.predict)

    def run(observations: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        if takes_mask and mask is None:
            raise no_mask(name, "action_masks")
        masks = {"action_masks": trees.to_numpy(mask)} if takes_mask else {}
        actions, state = owner.predict(observations, state=state, deterministic=deterministic, **masks)
        return actions, state

    recurrent = is_a(network, "RecurrentActorCriticPolicy")
    return [
        Call(f"{name}(obs, deterministic={deterministic})", run, _as_arrays, recurrent, takes_mask, (owner.predict,))
    ]


def _as_arrays(observations: Any, inputs: Inputs) -> Any:
    """`predict` places them itself."""
    return trees.map_leaves(
        trees.to_numpy, observations if inputs.normalizer is None else inputs.normalizer(observations)
    )
