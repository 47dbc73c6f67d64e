"""rsl_rl: its `VecEnv`, as Isaac Lab and mjlab wrap their envs in it, and its models."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.actor import Step
from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.reward import Transition
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.foreign import Env, Policy, parameters_of
from rl_eval_callback.libraries import Integration
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.trees import Tree


class RslRl(Integration):
    packages = ("rsl_rl",)

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return RslRlAdapter if hasattr(type(env), "get_observations") else None

    def conventions(self, policy: Policy, deterministic: bool) -> list[Convention]:
        is_model = isinstance(policy, nn.Module) and "stochastic_output" in parameters_of(policy)
        return [RslRlModel(policy, deterministic)] if is_model else []


class RslRlModel(Convention):
    """It reads observation groups from a TensorDict, and keeps its hidden state inside."""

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
        placed, groups = self.inputs(step.observation), self._groups
        if not isinstance(placed, Mapping) and len(groups) == 1:
            placed = {groups[0]: placed}
        if not isinstance(placed, Mapping) or not set(groups) <= set(placed.keys()):
            raise EvalError(
                f"{type(self._model).__name__} reads the observation groups {groups}, but the env's observation is "
                f"{trees.describe_sizes(step.observation)}. Evaluate on an env with the same groups as in training."
            )
        return self._model(trees.to_tensordict(placed, len(step.time)), stochastic_output=self._samples)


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
        """It plays as it is."""

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        _, extras = self._inner.reset(seed=seed, **options)
        return self.env.get_observations(), extras

    def step(self, actions: Tree, /) -> Transition:
        observations, rewards, dones, extras = self.env.step(actions)
        done = dones.bool()
        truncated = extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(done)
        return observations, rewards, done & ~truncated, done & truncated, extras

    def render(self, row: int) -> Any:
        return self._inner.render()
