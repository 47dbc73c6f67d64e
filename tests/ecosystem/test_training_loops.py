"""SB3's and TorchRL's own algorithms train under Lightning. The right policy is scored, and an unscaled one refused."""

import random
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, SerialEnv, set_exploration_type

from rl_eval_callback import EvalError
from tests.fakes import SEED
from tests.training import callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")

BATCHES, STEPS_OF_A_BATCH, EPISODES, CAP = 24, 8, 2, 40


def env_of(name):
    return "CartPole-v1" if name == "DQN" else "Pendulum-v1"


class Trains(L.LightningModule):
    def train_dataloader(self):
        return range(BATCHES)

    def plain_loop(self):
        env, returns = gym.make(self.env_id, max_episode_steps=CAP), []
        for seed in range(SEED, SEED + EPISODES):
            observation, total, done = env.reset(seed=seed)[0], 0.0, False
            while not done:
                observation, reward, terminated, truncated, _ = env.step(self.plain_action(observation))
                total, done = total + reward, terminated or truncated
            returns.append(total)
        return returns


OFF_POLICY = {"learning_starts": 16, "batch_size": 16, "buffer_size": 1000, "train_freq": STEPS_OF_A_BATCH}
ON_POLICY = {"n_steps": STEPS_OF_A_BATCH, "batch_size": STEPS_OF_A_BATCH, "n_epochs": 1}
SB3_OPTIONS = {
    "SAC": OFF_POLICY,
    "TD3": OFF_POLICY | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))},
    "PPO": ON_POLICY,
    "PPO with gSDE": ON_POLICY | {"use_sde": True},
    "DQN": OFF_POLICY,
}


class WithSB3(Trains):
    """Each batch is one turn of the algorithm's own `learn`: it collects, and then updates."""

    def __init__(self, name):
        super().__init__()
        self.automatic_optimization, self.env_id = False, env_of(name)
        network = {"net_arch": [16]} | ({"squash_output": True} if "gSDE" in name else {})
        self.algorithm = getattr(sb3, name[:3])(
            "MlpPolicy", self.env_id, policy_kwargs=network, learning_rate=0.01, seed=0, **SB3_OPTIONS[name]
        )
        self.algorithm.set_logger(Logger(None, []))
        self.actor = self.algorithm.policy

    def training_step(self, batch, batch_idx):
        self.algorithm.learn(STEPS_OF_A_BATCH, reset_num_timesteps=False)

    def configure_optimizers(self):
        return None

    def plain_action(self, observation):
        return self.algorithm.predict(observation, deterministic=True)[0]

    def wrong(self, obs):
        if isinstance(self.actor.action_space, gym.spaces.Discrete):
            return self.actor.q_net(obs).argmin(-1)
        return self.actor._predict(obs, deterministic=True)


class SquashingPPO(WithSB3):
    """SB3's own PPO only clips, so here its actor learns in a loop that squashes and scales."""

    def __init__(self):
        super().__init__("PPO")
        self.automatic_optimization, self.env = True, gym.make(self.env_id)
        self.observation = self.env.reset(seed=0)[0]

    def training_step(self, batch, batch_idx):
        steps = []
        for _ in range(STEPS_OF_A_BATCH):
            with torch.no_grad():
                action, _, log_prob = self.actor(observed := torch.tensor(self.observation)[None])
            self.observation, reward, *_ = self.env.step(self.actor.unscale_action(action.tanh().numpy())[0])
            steps.append((observed, action, log_prob, torch.tensor([reward]).float()))
        observations, actions, log_probs, rewards = map(torch.cat, zip(*steps, strict=True))
        ratios = (self.actor.evaluate_actions(observations, actions)[1] - log_probs).exp()
        advantages = rewards - rewards.mean()
        return -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()

    def configure_optimizers(self):
        return self.actor.optimizer

    def plain_action(self, observation):
        with torch.no_grad():
            return self.act(torch.tensor(observation)[None])[0].numpy()

    def act(self, obs):
        return 2 * self.wrong(obs)

    def wrong(self, obs):
        return self.actor(obs, deterministic=True)[0].tanh()


def network(inputs, outputs):
    return modules.MLP(inputs, outputs, num_cells=[16])


def torchrl_parts(name, spec):
    """The network, the actor around it, the actor with its exploration, and the loss."""
    if name == "DQN":
        actor = modules.QValueActor(net := network(4, 2), spec=spec)
        explorer = TensorDictSequential(actor, modules.EGreedyModule(spec, eps_init=0.2))
        return net, actor, explorer, objectives.DQNLoss(actor, action_space=spec)
    critic = modules.ValueOperator(network(4, 1), ["observation", "action"])
    if name == "TD3":
        unbounded = TensorDictModule(net := network(3, 1), ["observation"], ["action"])
        actor = TensorDictSequential(unbounded, modules.TanhModule(["action"], spec=spec))
        explorer = TensorDictSequential(actor, modules.AdditiveGaussianModule(spec, sigma_init=0.2))
        return net, actor, explorer, objectives.TD3Loss(actor, critic, action_spec=spec)
    actor = modules.ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(net := network(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
        ),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=name == "PPO",
    )
    if name == "SAC":
        return net, actor, actor, objectives.SACLoss(actor, critic)
    return net, actor, actor, objectives.ClipPPOLoss(actor, modules.ValueOperator(network(3, 1), ["observation"]))


class WithTorchRL(Trains):
    def __init__(self, name, one_hot=False):
        super().__init__()
        self.env_id = env_of(name)
        self.env = GymEnv(self.env_id, categorical_action_encoding=not one_hot)
        self.env.set_seed(0)
        self.net, self.actor, self.explorer, self.loss = torchrl_parts(name, self.env.action_spec)
        self.targets = None if name == "PPO" else objectives.SoftUpdate(self.loss, tau=0.05)

    def collect(self):
        return self.env.rollout(STEPS_OF_A_BATCH, self.explorer, break_when_any_done=False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            steps = self.collect()
        if self.targets is not None:
            self.targets.step()
        return sum(value for key, value in self.loss(steps).items() if key.startswith("loss"))

    def configure_optimizers(self):
        return torch.optim.Adam(self.loss.parameters(), 0.01)

    def plain_action(self, observation):
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            return self.env.action_spec.to_numpy(
                self.actor(TensorDict(observation=torch.tensor(observation)))["action"]
            )

    def wrong(self, obs):
        return self.net(obs).argmin(-1) if self.env_id == "CartPole-v1" else self.net(obs)[:, :1].tanh()


class TossesItsOwnCoin(WithTorchRL):
    """Explores at whole steps, so that the others show what the actor picks."""

    def __init__(self, one_hot):
        super().__init__("DQN", one_hot)
        self.coin = random.Random(0)

    def explore(self, tensordict):
        if self.coin.random() < 0.2:
            return self.env.rand_action(tensordict)
        return self.actor(tensordict)

    def collect(self):
        steps = [self.env.step(self.explore(self.env.reset())) for _ in range(STEPS_OF_A_BATCH)]
        return torch.stack([each.select("observation", "action", "next") for each in steps])


class WithCollector(WithTorchRL):
    def __init__(self):
        super().__init__("SAC")
        self.env = SerialEnv(2, partial(GymEnv, self.env_id, max_episode_steps=6))
        self.env.set_seed(0)
        self.batches = iter(Collector(self.env, self.explorer, frames_per_batch=STEPS_OF_A_BATCH))

    def collect(self):
        return next(self.batches).reshape(-1)


def trained(module, policy):
    scorer = callback(module.env_id, policy=policy, num_episodes=EPISODES, max_episode_steps=CAP)
    assert not any(fit(module, scorer, max_epochs=1).logger.column("eval/failed"))
    return [episode.reward for episode in scorer.result.episodes]


NAMES = ("SAC", "TD3", "PPO", "DQN")
LOOPS = {
    **{f"SB3 {name}": partial(WithSB3, name) for name in SB3_OPTIONS},
    "SB3 PPO that squashes": SquashingPPO,
    **{f"TorchRL {name}": partial(WithTorchRL, name) for name in NAMES},
    "TorchRL SAC with a collector": WithCollector,
    "TorchRL DQN with its own coin": partial(TossesItsOwnCoin, one_hot=False),
    "TorchRL DQN with one-hot actions": partial(TossesItsOwnCoin, one_hot=True),
}
# The first scales nothing. gSDE's noise is from an earlier step, and EGreedyModule's uniform draw has no centre.
WITHOUT_EVIDENCE = ("SB3 PPO", "SB3 PPO with gSDE", "TorchRL DQN")


@pytest.mark.parametrize("name", LOOPS)
def test_the_right_policy_gets_the_score_of_a_plain_loop(name):
    module = LOOPS[name]()
    untrained = nn.utils.parameters_to_vector(module.actor.parameters()).clone()
    assert trained(module, "act" if hasattr(module, "act") else "actor") == pytest.approx(module.plain_loop(), rel=1e-4)
    assert not torch.equal(untrained, nn.utils.parameters_to_vector(module.actor.parameters()))


@pytest.mark.parametrize("name", [name for name in LOOPS if name not in WITHOUT_EVIDENCE])
def test_a_policy_that_lacks_the_scaling_or_picks_other_actions_is_refused(name):
    with pytest.raises(EvalError, match="loop_actions"):
        trained(LOOPS[name](), "wrong")


def test_listening_to_a_torchrl_env_leaves_trainings_bits_alone():
    def weights_after(train):
        torch.manual_seed(0)
        train(module := WithCollector())
        return nn.utils.parameters_to_vector(module.actor.parameters())

    assert torch.equal(weights_after(partial(fit, max_epochs=1)), weights_after(partial(trained, policy="actor")))
