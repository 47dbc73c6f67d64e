"""One untrained policy of each kind, beside its own library's way of playing an episode."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.models import MLPModel, RNNModel
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import OneHot
from torchrl.envs import ExplorationType, set_exploration_type, step_mdp
from torchrl.modules import (
    EGreedyModule,
    GRUModule,
    LSTMModule,
    MaskedCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)

from tests.fakes import SEED, mlp

VECTOR = gym.spaces.Box(-3, 3, (3,))
IMAGE = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)
OBSERVATIONS = {"vector": VECTOR, "image": IMAGE, "dict": gym.spaces.Dict(policy=VECTOR, critic=VECTOR, camera=IMAGE)}


class Noise(gym.Env):
    """Random observations and masks, for 4 to 11 steps. Each action shows in the return, and none is chaotic."""

    def __init__(self, observations, discrete):
        self.observation_space = copy.deepcopy(OBSERVATIONS[observations])
        self.action_space = gym.spaces.Discrete(4) if discrete else gym.spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.left = self.np_random.integers(4, 12)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        return self.observation_space.sample(), float(np.sum(action) * (self.left + 1)), self.left == 0, False, {}

    def action_masks(self):
        return (np.arange(4) + self.left) % 3 > 0


ENVS = {
    "box": partial(Noise, "vector", discrete=False),
    "discrete": partial(Noise, "vector", discrete=True),
    "image": partial(Noise, "image", discrete=False),
    "dict": partial(Noise, "dict", discrete=False),
}


class Kind(NamedTuple):
    env: str
    build: Callable[[Any], Any]
    act: Callable[[Any, Any, Any, Any], tuple[Any, Any]]
    """(policy, env, one observation, state) to (action, state)."""
    samples: bool = True

    def policy(self):
        return self.build(ENVS[self.env]())

    def plain_loop(self, policy, episodes):
        scores = []
        for index in range(episodes):
            env, rewards, state, done = ENVS[self.env](), [], None, False
            observation, _ = env.reset(seed=SEED + index)
            while not done:
                with torch.no_grad():
                    action, state = self.act(policy, env, observation, state)
                observation, reward, done, _, _ = env.step(action)
                rewards.append(reward)
            scores.append((sum(rewards), len(rewards)))
        return scores


def sb3(algorithm, network, **options):
    def build(env):
        model = algorithm(network, env, device="cpu", **options)
        if hasattr(model.policy, "action_net"):  # It starts with outputs near zero.
            nn.init.normal_(model.policy.action_net.weight, std=0.3)
        return model

    return build


def predict(model, env, observation, state):
    return model.predict(observation, state=state, episode_start=np.array([state is None]), deterministic=True)


def predict_masked(model, env, observation, state):
    return model.predict(observation, action_masks=env.action_masks(), deterministic=True)


def tanh_normal(env):
    network = TensorDictModule(nn.Sequential(mlp(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        network, ["loc", "scale"], distribution_class=TanhNormal, default_interaction_type="random"
    )


def masked_categorical(env):
    keys = {"logits": "logits", "mask": "action_mask"}
    network = TensorDictModule(mlp(3, 4), ["observation"], ["logits"])
    return ProbabilisticActor(network, keys, distribution_class=MaskedCategorical)


def epsilon_greedy(env):
    return TensorDictSequential(QValueActor(mlp(3, 4), spec=OneHot(4)), EGreedyModule(OneHot(4), eps_init=0.9))


def with_memory(cell, env, **options):
    memory = cell(input_size=3, hidden_size=8, in_key="observation", out_key="features", **options)
    return TensorDictSequential(memory, TensorDictModule(mlp(8, 2), ["features"], ["action"]))


def call_on_tensordict(actor, env, observation, state):
    tensordict = TensorDict(is_init=torch.tensor([state is None]), action_mask=torch.tensor(env.action_masks()))
    if state is not None:
        tensordict.update(state.select(*(key for key in state.keys() if key.startswith("recurrent"))))  # noqa: SIM118
    tensordict.update(observation if isinstance(observation, dict) else {"observation": observation})
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        action = actor(tensordict)["action"].numpy()
    action = action.argmax() if action.shape == (4,) else action
    return action, step_mdp(tensordict) if "next" in tensordict else tensordict


def rsl_rl(cls, **options):
    def build(env=None, size=3, actions=2):
        sample = TensorDict(policy=torch.randn(16, size) * 2 + 1, batch_size=[16])
        distribution = {"class_name": "GaussianDistribution", "init_std": 0.1}
        model = cls(sample, {"actor": ["policy"]}, "actor", actions, [16], "tanh", True, None, distribution, **options)
        model.update_normalization(sample)
        return model

    return build


def call_rsl_rl(model, env, observation, state):
    if state is None:
        model.reset()
    group = observation["policy"] if isinstance(observation, dict) else observation
    return model(TensorDict(policy=group[None], batch_size=[1]))[0].numpy(), "started"


KINDS = {
    "sb3 ppo": Kind("box", sb3(PPO, "MlpPolicy"), predict),
    "sb3 ppo, its policy": Kind("discrete", lambda env: sb3(PPO, "MlpPolicy")(env).policy, predict),
    "sb3 cnn": Kind("image", sb3(PPO, "CnnPolicy"), predict),
    "sb3 dict": Kind("dict", sb3(PPO, "MultiInputPolicy"), predict),
    "sb3 dqn": Kind("discrete", sb3(DQN, "MlpPolicy", buffer_size=10), predict, samples=False),
    "sb3 sac": Kind("box", sb3(SAC, "MlpPolicy", buffer_size=10), predict),
    "sb3 recurrent": Kind("box", sb3(RecurrentPPO, "MlpLstmPolicy"), predict),
    "sb3 maskable": Kind("discrete", sb3(MaskablePPO, "MlpPolicy"), predict_masked),
    "tensordict module": Kind(
        "dict", lambda env: TensorDictModule(mlp(3, 2), ["critic"], ["action"]), call_on_tensordict, samples=False
    ),
    "torchrl tanh normal": Kind("box", tanh_normal, call_on_tensordict),
    "torchrl masked": Kind("discrete", masked_categorical, call_on_tensordict),
    "torchrl epsilon greedy": Kind("discrete", epsilon_greedy, call_on_tensordict),
    "torchrl lstm": Kind("box", partial(with_memory, LSTMModule), call_on_tensordict, samples=False),
    "torchrl gru": Kind("box", partial(with_memory, GRUModule), call_on_tensordict, samples=False),
    "rsl_rl mlp": Kind("dict", rsl_rl(MLPModel), call_rsl_rl),
    "rsl_rl lstm": Kind("dict", rsl_rl(RNNModel, rnn_hidden_dim=8), call_rsl_rl),
    "rsl_rl gru": Kind("box", rsl_rl(RNNModel, rnn_type="gru", rnn_hidden_dim=8), call_rsl_rl),
}
