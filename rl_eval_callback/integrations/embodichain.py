"""EmbodiChain's simulated envs, and its call: `get_action(TensorDict)` with flat `obs` and `critic_obs`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.info import look_up
from rl_eval_callback.envs.layers import core_of
from rl_eval_callback.envs.vector import VectorAdapter
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.policies.signature import BySignature, OnTensorDict, calls_of, takes_tensordict
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, Policy
from rl_eval_callback.support.libraries import Integration
from rl_eval_callback.support.trees import Tree

_EXIT_SWITCH = "EMBODICHAIN_SIM_EXIT_PROCESS"


class EmbodiChain(Integration):
    packages = ("embodichain",)
    simulates_rows_apart = True

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return SimulatedAdapter if hasattr(core_of(env), "sim") else None

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Keep a simulated env's `close` from ending the process, which it does with `os._exit(0)` by default."""
        before, os.environ[_EXIT_SWITCH] = os.environ.get(_EXIT_SWITCH), "0"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_EXIT_SWITCH]
            else:
                os.environ[_EXIT_SWITCH] = before

    def conventions(self, policy: Policy, deterministic: bool) -> list[Convention]:
        """The ways to call any method named `get_action`, since people copy this convention without the library."""
        annotated = takes_tensordict(policy) if getattr(policy, "__name__", "") == "get_action" else False
        if annotated is False:
            return []
        flat = calls_of(policy, deterministic, OnFlatGroups)
        if getattr(_owner_of(policy), "actor_obs_groups", None):
            return flat
        if annotated:
            return flat + calls_of(policy, deterministic, OnTensorDict)
        return calls_of(policy, deterministic) + flat


class SimulatedAdapter(VectorAdapter):
    kind = "an EmbodiChain env"

    @property
    def can_be_built_again(self) -> bool:
        """False. Closing only queues a world for destruction, so each new one would add to the memory in use."""
        return False


class OnFlatGroups(BySignature):
    def arrange(self, observations: Tree) -> Tree:
        owner, selected = _owner_of(self.function), self.inputs.selected(observations)
        entries = {"obs": self.inputs.normalized(flatten(selected, getattr(owner, "actor_obs_groups", None)))}
        if getattr(owner, "uses_separate_critic_obs", False):
            entries["critic_obs"] = self.inputs.place(flatten(selected, getattr(owner, "critic_obs_groups", None)))
        return trees.to_tensordict(entries, len(entries["obs"]))


def _owner_of(method: Policy) -> object:
    owner = getattr(method, "__self__", None)
    return getattr(owner, "module", owner)


def flatten(observations: Tree, groups: Sequence[str] | None) -> torch.Tensor:
    """Join the observations into one tensor: the groups in their configured order, and the keys of each sorted."""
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


def _sorted_leaves(tree: Tree) -> Iterator[torch.Tensor]:
    if isinstance(tree, Mapping):
        for key in sorted(tree.keys()):
            yield from _sorted_leaves(tree[key])
    else:
        yield from (torch.as_tensor(leaf) for _, leaf in trees.leaves(tree))
