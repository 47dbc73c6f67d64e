"""rsl_rl: its `VecEnv`, as Isaac Lab and mjlab wrap their envs in it, and its models."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.reward import Transition
from rl_eval_callback.envs.vector import frame_of, row_action_space
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, Policy, parameters_of, patched
from rl_eval_callback.support.libraries import Integration, integration_of
from rl_eval_callback.support.trees import Tree


class RslRl(Integration):
    packages = ("rsl_rl",)

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return RslRlAdapter if hasattr(type(env), "get_observations") else None

    def conventions(self, policy: Policy, deterministic: bool) -> list[Convention]:
        owner = getattr(policy, "__self__", None) if getattr(policy, "__name__", "") == "act_inference" else policy
        if isinstance(integration_of(owner), RslRl) and hasattr(owner, "act_inference"):
            return [RslRlActorCritic(owner, deterministic)]
        is_model = isinstance(policy, nn.Module) and "stochastic_output" in parameters_of(policy)
        return [RslRlModel(policy, deterministic)] if is_model else []


class RslRlModel(Convention):
    """Calls a model that reads observation groups from a TensorDict, and keeps its hidden state inside."""

    def __init__(self, model: Policy, deterministic: bool) -> None:
        self._model, self._samples = model, not deterministic
        self._groups = [*getattr(model, "obs_groups", ()), *getattr(model, "obs_groups_2d", ())]
        self.recurrent = bool(getattr(model, "is_recurrent", False))
        self.entered = (model, model.reset) if self.recurrent else (model,)
        self.description = f"{type(model).__name__}(TensorDict, stochastic_output={self._samples})"

    def reset(self) -> None:
        if self.recurrent:
            self._model.reset()

    def act(self, step: Step) -> Any:
        return self._model(self._observations(step), stochastic_output=self._samples)

    def _observations(self, step: Step) -> Tree:
        placed, groups = self.inputs(step.observation), self._groups
        if not isinstance(placed, Mapping) and len(groups) == 1:
            placed = {groups[0]: placed}
        if not isinstance(placed, Mapping) or not set(groups) <= set(placed.keys()):
            raise EvalError(
                f"{type(self._model).__name__} reads the observation groups {groups}, but the env's observation is "
                f"{trees.describe_sizes(step.observation)}. Evaluate on an env with the same groups as in training."
            )
        return trees.to_tensordict(placed, len(step.time))


class RslRlActorCritic(RslRlModel):
    """Calls an `ActorCritic`, up to rsl_rl 3. Its methods apply the normalizer and the memory; its `actor` does not."""

    def __init__(self, model: Policy, deterministic: bool) -> None:
        super().__init__(model, deterministic)
        self._method = model.act_inference if deterministic else model.act
        self._groups = list(getattr(model, "obs_groups", {}).get("policy", ()))
        self.entered = (self._method, model.reset) if self.recurrent else (self._method,)
        self.description = f"{type(model).__name__}.{self._method.__name__}(obs)"

    def act(self, step: Step) -> Any:
        # rsl_rl 2 has no groups, and takes one tensor.
        return self._method(self._observations(step) if self._groups else self.inputs(step.observation))


class RslRlAdapter(BatchAdapter):
    kind = "an rsl_rl VecEnv"

    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        if len(layers(env)) == 1:
            raise EvalError(
                "An rsl_rl VecEnv has no seeded reset. Keep the env that it wraps in its `env` attribute, with "
                "Gymnasium's `reset(seed=...)`, or pass that env itself."
            )
        self._inner = layers(env)[1]
        self.rows = env.num_envs
        self.action_space = row_action_space(self._inner, self.rows)

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        """Read the endings from the inner env. For a task of finite horizon, the wrapper does not pass time-outs on."""
        inner_step = self._inner.step

        def step(actions: Tree) -> Any:
            transition = inner_step(actions)
            self._endings = transition[2:4] if len(transition) == 5 else None
            return transition

        self._endings = None
        stack.enter_context(patched(self._inner, "step", step))

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        _, extras = self._inner.reset(seed=seed, **options)
        observations = self.env.get_observations()
        # rsl_rl 2 gives them with their extras.
        return observations[0] if isinstance(observations, tuple) else observations, extras

    def step(self, actions: Tree, /) -> Transition:
        observations, rewards, dones, extras = self.env.step(actions)
        done = dones.bool()
        if self._endings is not None:
            terminated, timed_out = self._endings
            truncated = timed_out.bool() & ~terminated.bool()
        else:
            truncated = extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(done)
        return observations, rewards, done & ~truncated, done & truncated, extras

    def render(self, row: int) -> Any:
        return frame_of(self._inner, row)
