"""Read the agent off a LightningModule, along with what the module tells of its training before that starts."""

import re
from dataclasses import replace

from torch import nn

from rl_eval_callback.checks.unused_normalizer import held_means
from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.envs.task import HeldMean, Training
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.walking.structure import Structure

_FOR_EVALUATION = re.compile(r"(^|[_.'])(eval\w*|test(ing)?|val(id\w*)?|video|render\w*)($|[_.'\[])")


def agent_of(config: Config, module: nn.Module) -> Agent:
    policy = module if config.policy is None else select("policy", config.policy, module)
    return Agent.of(policy, select("normalizer", config.normalizer, module), module)


def held_envs(*holders: object, through_code: bool = False) -> list[tuple[str, Env]]:
    """With their paths, and without those that are only a layer of another."""
    found = Structure({"": holders}, through_code=through_code).envs
    inner = {id(layer) for _, env in found for layer in all_layers(env)[1:]}
    return [(path, env) for path, env in found if id(env) not in inner]


def surveyed(agent: Agent, config: Config, module: nn.Module, *data: object) -> Training:
    """`data` may hold envs too. Only listening tells which env training steps; until then, a name excuses one."""
    envs = [env for path, env in held_envs(module, *data) if not _FOR_EVALUATION.search(path)]
    envs = [env for env in envs if env is not config.env] or envs
    found, named = Training.of(envs, agent.normalizer and agent.normalizer.live), agent.training
    training = Training(named.tasks or found.tasks, named.cores | found.cores)
    return training if training.tasks else replace(training, means=unnamed_means(config, module, *data))


def unnamed_means(config: Config, module: nn.Module, *data: object) -> tuple[HeldMean, ...]:
    means = held_means(Structure({"module": module}, through_code=False), Structure({"data": data}, through_code=False))
    return tuple(each for each in means if each.of_actions or config.normalizer is None)
