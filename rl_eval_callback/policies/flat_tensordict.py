"""EmbodiChain's call: `get_action(TensorDict)` with flattened observations under `obs` and `critic_obs`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rl_eval_callback import trees
from rl_eval_callback.envs.info import look_up
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.inputs import Inputs


def has_groups(policy: Any) -> bool:
    return bool(getattr(getattr(policy, "module", policy), "actor_obs_groups", None))


def call(plain: Call, policy: Any) -> Call:
    owner = getattr(policy, "module", policy)
    actor_groups = getattr(owner, "actor_obs_groups", None)
    critic_groups = getattr(owner, "critic_obs_groups", None)
    separate_critic = getattr(owner, "uses_separate_critic_obs", False)

    def arrange(observations: Any, inputs: Inputs) -> Any:
        entries = {"obs": inputs.normalized(flatten(observations, actor_groups))}
        if separate_critic:
            entries["critic_obs"] = inputs.plain(flatten(observations, critic_groups))
        return trees.to_tensordict(entries, len(entries["obs"]))

    return replace(plain, description=plain.description.replace("(obs", "(TensorDict", 1), arrange=arrange)


def flatten(observations: Any, groups: Sequence[str] | None) -> torch.Tensor:
    """Groups in their configured order; within a group, keys sorted at each level."""
    selected = [look_up(observations, group)[0] for group in groups] if groups else [observations]
    for group, part in zip(groups or (), selected, strict=False):
        if part is None:
            raise EvalError(
                f"The policy reads the observation group {group!r}, but the env's observation is "
                f"{trees.describe_sizes(observations)}. Evaluate on an env with the same groups as in training."
            )
    columns = [leaf.reshape(len(leaf), -1) for part in selected for leaf in _sorted_leaves(part)]
    flat = torch.cat(columns, dim=1)
    return flat if flat.is_floating_point() else flat.float()


def _sorted_leaves(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, Mapping):
        for key in sorted(tree.keys()):
            yield from _sorted_leaves(tree[key])
    else:
        yield from (torch.as_tensor(leaf) for _, leaf in trees.leaves(tree))
