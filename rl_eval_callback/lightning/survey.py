"""Read the agent off a LightningModule, along with what the module tells of its training before that starts."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.checks.unused_normalizer import held_means
from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.envs.task import HeldMean, Training
from rl_eval_callback.lightning.averaging import module_for
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support.foreign import Env, is_env
from rl_eval_callback.support.walking.kinds import ATOMS
from rl_eval_callback.support.walking.structure import Structure

_FOR_EVALUATION = re.compile(r"(^|[_.'])(eval\w*|test(ing)?|val(id\w*)?|video|render\w*)($|[_.'\[])")
"""The paths of held envs that may be played before we have seen which env training steps. It decides no score."""


_DEEPEST = 32
_DATA = frozenset({*ATOMS, np.ndarray, torch.Tensor, np.float32, np.float64, np.int64, np.bool_})


class Survey(Structure):
    """A walk over a whole module, for its envs and its statistics. It passes over a replay buffer's entries."""

    def _visit(self, value: Any, path: str, owner: object, count: int) -> None:
        if path.count(".") + path.count("[") <= _DEEPEST:
            super()._visit(value, path, owner, count)

    def _is_worth_a_visit(self, item: object, count: int) -> bool:
        if count == 1 or is_env(item):
            return type(item) not in ATOMS
        parts = item if isinstance(item, tuple | list | dict) else getattr(item, "__dict__", None) or [item]
        return not _DATA.issuperset(map(type, parts.values() if isinstance(parts, dict) else parts))


def agent_of(config: Config, module: nn.Module, replacements: Replacements | None = None) -> Agent:
    """The policy and the normalizer that the settings select. `replacements` are averaged weights."""
    replacements = replacements or {}
    selectors = [each for each in (config.policy, config.normalizer) if each is not None]
    source = module_for(selectors, module, replacements)
    policy = source if config.policy is None else select("policy", config.policy, source)
    agent = Agent.of(policy, select("normalizer", config.normalizer, source), module)
    agent.replacements = replacements
    return agent


def held_envs(*holders: object, through_code: bool = False) -> list[tuple[str, Env]]:
    """The envs that these objects hold, with their paths, and without those that are only a layer of another."""
    found = Survey({"": holders}, through_code=through_code).envs
    inner = {id(layer) for _, env in found for layer in all_layers(env)[1:]}
    return [(path, env) for path, env in found if id(env) not in inner]


def surveyed(agent: Agent, config: Config, module: nn.Module, *data: object) -> Training:
    """What the module and its `data` show of training before that starts.

    Until we have seen which env training steps, any held env may be the one, unless it is named like `eval_env`.
    """
    held, named = held_envs(module, *data), agent.training
    others = [env for _, env in held if env is not config.env]
    guarded = [env for path, env in held if not _FOR_EVALUATION.search(path)]
    guarded = [env for env in guarded if env is not config.env] or guarded
    tasks = Training.of(others, agent.normalizer and agent.normalizer.live).tasks
    training = Training(named.tasks or tasks, named.cores | Training.of(guarded).cores)
    return training if training.tasks else replace(training, means=unnamed_means(config, module, *data))


def unnamed_means(config: Config, module: nn.Module, *data: object) -> tuple[HeldMean, ...]:
    """The held arrays that may be training's means, and that `normalizer` does not account for."""
    means = held_means(Survey({"module": module}, through_code=False), Survey({"data": data}, through_code=False))
    return tuple(each for each in means if each.of_actions or config.normalizer is None)
