"""Small Lightning RL modules in the styles that people write them. Each really trains, on an env that it holds.

`play(observation)` is the module's own way to act on one observation without exploration, and `test_env()` is the env
on which it would. Together they are the plain loop that its score is held to.
"""

import copy
import itertools
import random
from collections import deque

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, IterableDataset

from tests.fakes import mlp


class Swing(PendulumEnv):
    """Charges for the action as it was given, as MuJoCo's tasks do. So clipping shows in the score."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - float(action[0]) ** 2, *rest


def pendulum(**keywords):
    return gym.make(gym.envs.registration.EnvSpec("Swing-v0", Swing, max_episode_steps=12), **keywords)


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=30)


def floats(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.float32)


def loud(net, gain=20):
    """Its outputs leave Pendulum's bounds from the start."""
    with torch.no_grad():
        net[-1].weight *= gain
    return net


class Catch(gym.Env):
    """Pays for naming the brightest column of an image of bytes."""

    observation_space = gym.spaces.Box(0, 255, (1, 4, 4), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        self.t += 1
        reward = float(self.image[0, :, action].mean())
        return self.draw(), reward, self.t == 8, False, {}

    def draw(self):
        self.image = self.np_random.integers(0, 256, (1, 4, 4), np.uint8)
        return self.image


class Base(L.LightningModule):
    def train_dataloader(self):
        return itertools.count()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=1e-4)


def cleanrl_env(normalizes=False):
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(pendulum())))
    if normalizes:
        env = wrappers.NormalizeObservation(env)
        env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


class CleanAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor_mean = mlp(3, 1, 8), loud(mlp(3, 1, 8))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 1))

    def get_action_and_value(self, x, action=None):
        probs = Normal(self.actor_mean(x), self.actor_logstd.exp())
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action).sum(1), self.critic(x)


class CleanPPO(Base):
    """A vector env with wrappers, manual optimization, and minibatches of as many rows as there are envs."""

    def __init__(self, normalizes=False, vector=gym.vector.SyncVectorEnv):
        super().__init__()
        self.automatic_optimization, self.agent, self.normalizes = False, CleanAgent(), normalizes
        self.envs = vector([lambda: cleanrl_env(normalizes)] * 4)
        self.next_obs = floats(self.envs.reset(seed=1)[0])

    def training_step(self, *_):
        rollout = []
        for _ in range(4):
            with torch.no_grad():
                action = self.agent.get_action_and_value(self.next_obs)[0]
            observation, reward, *_ = self.envs.step(action.numpy())
            rollout.append((self.next_obs, action, floats(reward)))
            self.next_obs = floats(observation)
        obs, actions, rewards = map(torch.cat, zip(*rollout, strict=True))
        for rows in torch.randperm(len(obs)).chunk(4):
            _, logprob, value = self.agent.get_action_and_value(obs[rows], actions[rows])
            self.optimizers().zero_grad()
            self.manual_backward((value[:, 0] - rewards[rows]).square().mean() - (logprob * rewards[rows]).mean())
            self.optimizers().step()

    def on_train_end(self):
        self.statistics = self.normalizes and self.envs.get_attr("obs_rms")
        self.envs.close()

    def test_env(self):
        return wrappers.ClipAction(pendulum())

    def play(self, observation):
        if self.normalizes:
            parts = self.statistics
            counts, means = [each.count for each in parts], np.array([each.mean for each in parts])
            mean = np.average(means, 0, counts)
            var = np.average(np.array([each.var for each in parts]) + (means - mean) ** 2, 0, counts)
            observation = np.clip((observation - mean) / np.sqrt(var + 1e-8), -10, 10)
        return self.agent.actor_mean(floats(observation)).numpy()


class TemplateAgent:
    def __init__(self, env, buffer, prepare):
        self.env, self.buffer, self.prepare = env, buffer, prepare
        self.env.action_space.seed(0)
        self.state = self.env.reset(seed=0)[0]

    def reset(self):
        self.state = self.env.reset()[0]

    @torch.no_grad()
    def play_step(self, net, epsilon):
        if np.random.random() < epsilon:
            action = self.env.action_space.sample()
        else:
            action = int(net(self.prepare(floats([self.state]))).argmax(1))
        state, reward, terminated, truncated, _ = self.env.step(action)
        self.buffer.append((self.state, action, np.float32(reward)))
        self.state = state
        if terminated or truncated:
            self.reset()


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


class TemplateDQN(Base):
    """Lightning's DQN template: an agent object holds the env, and the constructor fills the buffer at random."""

    def __init__(self, make=cartpole, net=None, prepare=lambda obs: obs, epsilon=0.3, batch_size=8):
        super().__init__()
        self.test_env, self.epsilon, self.batch_size = make, epsilon, batch_size
        self.net, self.buffer = net or mlp(4, 2, 8), deque(maxlen=100)
        self.agent = TemplateAgent(make(), self.buffer, prepare)
        for _ in range(16):
            self.agent.play_step(self.net, 1.0)

    def forward(self, x):
        return self.net(x)

    def train_dataloader(self):
        draws = Stream(lambda: (random.choice(self.buffer) for _ in itertools.count()))
        return DataLoader(draws, batch_size=self.batch_size)

    def augmented(self, states):
        return states

    def training_step(self, batch, _):
        self.agent.play_step(self.net, self.epsilon)
        states, actions, rewards = batch
        values = self.net(self.augmented(self.agent.prepare(states.float())))
        return nn.functional.smooth_l1_loss(values.gather(1, actions[:, None])[:, 0], rewards)

    def play(self, observation):
        return int(self.net(self.agent.prepare(floats([observation]))).argmax())


class PixelDQN(TemplateDQN):
    """The loop divides by 255, and updates see shifted images."""

    def __init__(self, **options):
        net = nn.Sequential(nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 4))
        super().__init__(Catch, net, lambda obs: obs / 255, **options)

    def forward(self, x):
        return self.net(x.float())

    def augmented(self, states):
        return states.roll(random.choice([-1, 1]), -2) + 0.05 * torch.randn_like(states)


class TemplatePPO(Base):
    """Lightning's PPO template: a generator inside the dataset plays, one observation at a time."""

    def __init__(self, prepare=lambda obs: obs):
        super().__init__()
        self.env, self.actor, self.critic, self.prepare = cartpole(), mlp(4, 2, 8), mlp(4, 1, 8), prepare
        self.state = floats(self.env.reset(seed=0)[0])

    def forward(self, x):
        pi = Categorical(logits=self.actor(x))
        return pi, pi.sample(), self.critic(x)

    def trajectories(self):
        while True:
            rollout = []
            for _ in range(16):
                with torch.no_grad():
                    action = self(self.prepare(self.state))[1]
                state, reward, terminated, truncated, _ = self.env.step(action.numpy())
                rollout.append((self.prepare(self.state), action, np.float32(reward)))
                self.state = floats(self.env.reset()[0] if terminated or truncated else state)
            yield from rollout

    def train_dataloader(self):
        return DataLoader(Stream(self.trajectories), batch_size=8)

    def training_step(self, batch, _):
        states, actions, rewards = batch
        pi, _, values = self(states)
        return (values[:, 0] - rewards).square().mean() - (pi.log_prob(actions) * rewards).mean()

    test_env = staticmethod(cartpole)

    def play(self, observation):
        return int(self.actor(self.prepare(floats(observation))).argmax())


class OffPolicy(Base):
    """One env step for each batch, after a random warm-up. Subclasses say how they act."""

    def __init__(self, make=pendulum, warm_up=0, batch_size=8):
        super().__init__()
        self.test_env, self.warm_up, self.batch_size = make, warm_up, batch_size
        self.env, self.actor, self.replay = make(), mlp(3, 1, 8), []
        self.env.action_space.seed(0)

    def on_train_start(self):
        self.obs = self.env.reset(seed=0)[0]

    def training_step(self, *_):
        with torch.no_grad():
            warm = len(self.replay) >= self.warm_up
            action = self.explore(self.obs) if warm else self.env.action_space.sample()
        self.replay.append(self.obs)
        self.obs, _, terminated, truncated, _ = self.env.step(action)
        if terminated or truncated:
            self.obs = self.env.reset()[0]
        return self.loss(floats(random.choices(self.replay, k=self.batch_size)))

    def explore(self, observation):
        return self.play(observation)

    def play(self, observation):
        return self.actor(floats(observation)).numpy()

    def loss(self, batch):
        return self.actor(batch).square().mean()


class SquashedActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = loud(mlp(3, 2, 8), 60)

    def forward(self, obs):
        mean, log_std = self.net(obs).chunk(2, -1)
        return mean, log_std.clamp(-3, -1)

    def act(self, obs, deterministic=False):
        mean, log_std = self(obs)
        return 2 * (mean if deterministic else Normal(mean, log_std.exp()).rsample()).tanh()


class SAC(OffPolicy):
    def __init__(self, warm_up=25, **options):
        super().__init__(warm_up=warm_up, **options)
        self.actor = SquashedActor()

    def explore(self, observation):
        return self.actor.act(floats(observation)[None])[0].numpy()

    def play(self, observation):
        return self.actor.act(floats(observation), deterministic=True).numpy()

    def loss(self, batch):
        return self.actor.act(batch).square().mean()


class TD3(OffPolicy):
    """The actor is unbounded. The loop adds noise and clips."""

    def __init__(self, noise=0.2, **options):
        super().__init__(**options)
        self.actor, self.noise = loud(self.actor), noise

    def explore(self, observation):
        return (self.actor(floats(observation)).numpy() + np.random.normal(0, self.noise, 1)).clip(-2, 2)

    def play(self, observation):
        return super().play(observation).clip(-2, 2)


class SquashingDDPG(TD3):
    """The loop squashes what the actor gives."""

    def __init__(self):
        super().__init__()
        self.actor[-1].bias.data += 8

    def explore(self, observation):
        return 2 * np.tanh(self.actor(floats(observation)).numpy() / 4 + np.random.normal(0, self.noise, 1))

    def play(self, observation):
        return 2 * np.tanh(self.actor(floats(observation)).numpy() / 4)


class Whitener(nn.Module):
    """Updates in train mode, `before` or after it answers."""

    def __init__(self, before):
        super().__init__()
        self.before = before
        self.register_buffer("mu", torch.zeros(3))
        self.register_buffer("spread", torch.ones(3))

    def forward(self, obs):
        earlier = (obs - self.mu) / self.spread
        if self.training:
            rows = obs.reshape(-1, 3)
            self.spread.lerp_((rows - self.mu).abs().mean(0) + 0.1, 0.1)
            self.mu.lerp_(rows.mean(0), 0.1)
        return (obs - self.mu) / self.spread if self.before else earlier


class Whitened(OffPolicy):
    def __init__(self, before, **options):
        super().__init__(**options)
        self.whiten = Whitener(before)

    def explore(self, observation):
        return self.actor(self.whiten(floats(observation)[None]))[0].numpy()

    def play(self, observation):
        return self.actor((floats(observation) - self.whiten.mu) / self.whiten.spread).numpy()

    def loss(self, batch):
        return super().loss((batch - self.whiten.mu) / self.whiten.spread)


class Averaged(OffPolicy):
    """Training acts with the actor, and its moving average is what gets scored."""

    def __init__(self, scale=1.0, **options):
        super().__init__(**options)
        self.ema, self.scale = copy.deepcopy(self.actor).requires_grad_(False), scale

    def on_train_batch_end(self, *_):
        for averaged, live in zip(self.ema.parameters(), self.actor.parameters(), strict=True):
            averaged.lerp_(live.detach(), 0.1)

    def explore(self, observation):
        return self.actor(floats(observation) * self.scale).numpy()

    def play(self, observation):
        return self.ema(floats(observation) * self.scale).numpy()


class RunningMoments:
    def __init__(self):
        self.mean, self.var = np.zeros(3), np.ones(3)

    def update(self, batch):
        self.mean, self.var = 0.9 * self.mean + 0.1 * batch.mean(0), 0.9 * self.var + 0.1 * batch.var(0)

    def normalize(self, obs):
        return (obs - self.mean) / np.sqrt(self.var + 1e-8)


class VectorA2C(Base):
    """Statistics in a plain object, which the loop updates as soon as a step returns."""

    def __init__(self, rows=8):
        super().__init__()
        self.latest_envs = gym.vector.SyncVectorEnv([pendulum] * rows)
        self.actor, self.obs_rms = mlp(3, 1, 8), RunningMoments()
        self.obs = self.latest_envs.reset(seed=0)[0]

    def standardized(self, obs):
        return RunningMoments.normalize(self.obs_rms, np.asarray(obs))

    def training_step(self, *_):
        pi = Normal(self.actor(floats(self.standardized(self.obs))), 0.1)
        action = pi.sample()
        self.obs, reward, *_ = self.latest_envs.step(action.numpy())
        self.obs_rms.update(self.obs)
        return -(pi.log_prob(action)[:, 0] * floats(reward)).mean()

    test_env = staticmethod(pendulum)

    def play(self, observation):
        return self.actor(floats(self.standardized(observation))).numpy()


class Cloning(Base):
    """Learns offline. It holds an env only for the sizes of its spaces."""

    def __init__(self, normalizes=False):
        super().__init__()
        self.env, self.actor, self.data = pendulum(), mlp(3, 1, 8), torch.randn(64, 3) * 2 + 1
        self.moments = RunningMoments() if normalizes else None

    def inputs(self, obs):
        return floats(self.moments.normalize(obs) if self.moments else obs)

    def training_step(self, *_):
        batch = self.data[torch.randint(64, (8,))].numpy()
        if self.moments:
            self.moments.update(batch)
        return (self.actor(self.inputs(batch))[:, 0] - floats(batch[:, 2])).square().mean()

    test_env = staticmethod(pendulum)

    def play(self, observation):
        return self.actor(self.inputs(observation)).numpy()


class Doubles(gym.Wrapper):
    def step(self, action):
        return self.env.step(2 * action)


class Repeats(gym.Wrapper):
    def step(self, action):
        _, first, terminated, truncated, _ = transition = self.env.step(action)
        if terminated or truncated:
            return transition
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


class Logs(gym.Wrapper):
    def step(self, action):
        self.last = self.env.step(action)
        return self.last


class Shifts(gym.ObservationWrapper):
    """A hand-written normalizer, under no name that says so."""

    def __init__(self, env):
        super().__init__(env)
        self.centre = np.zeros(3, np.float32)

    def observation(self, observation):
        self.centre = 0.9 * self.centre + 0.1 * observation
        return self.shift(observation)

    def shift(self, observation):
        return np.asarray(observation) - self.centre


class BehindShifts(OffPolicy):
    def __init__(self):
        super().__init__(lambda: Shifts(pendulum()))
        self.test_env = pendulum

    def explore(self, observation):
        return super().play(observation)

    def play(self, observation):
        return super().play(self.env.shift(observation))


class BehindNormalizer(BehindShifts):
    def __init__(self):
        super().__init__()
        self.env = wrappers.NormalizeObservation(pendulum())

    def standardized(self, obs):
        return (np.asarray(obs) - self.env.obs_rms.mean) / np.sqrt(self.env.obs_rms.var + 1e-8)

    def play(self, observation):
        return self.explore(self.standardized(observation))


class WhitenedEverywhere(Whitened):
    """Minibatches move the statistics too."""

    def loss(self, batch):
        return self.actor(self.whiten(batch)).square().mean()


class DriftingDDPG(TD3):
    """Ornstein-Uhlenbeck noise, which stays on one side for many steps."""

    def __init__(self, drift=-0.4):
        super().__init__()
        self.drift = drift
        with torch.no_grad():
            self.actor[-1].weight *= 0.02
            self.actor[-1].bias.fill_(2.2)

    def explore(self, observation):
        self.drift += -0.02 * self.drift + np.random.normal(0, 0.01)
        return (self.actor(floats(observation)).numpy() + self.drift).clip(-2, 2)


class Growing(TD3):
    """Its actions leave the bounds only from step `at`."""

    def __init__(self, at):
        super().__init__(noise=0.01)
        self.actor, self.at = mlp(3, 1, 8), at

    def on_train_batch_end(self, *_):
        if self.global_step == self.at:
            self.actor[-1].bias.data += 5


class ManyEnvs(TemplateDQN):
    """A list of single envs, each with its own rate of exploration."""

    def __init__(self, epsilon=1.0, **options):
        super().__init__(epsilon=epsilon, **options)
        self.others = [TemplateAgent(cartpole(), self.buffer, self.agent.prepare) for _ in range(2)]

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        for agent in self.others:
            agent.play_step(self.net, 0.0)
        return loss


class Replaying(Averaged):
    """Three updates for each env step."""

    def training_step(self, batch, index):
        return self.loss(floats(self.replay[-1:] * 8)) if index % 3 else super().training_step(batch, index)


class Probed(SAC):
    """Now and then it plays a variant of the task itself, and does so before its first training step."""

    def __init__(self):
        super().__init__()
        self.probe = Doubles(pendulum(g=3.0))

    @torch.no_grad()
    def on_train_batch_start(self, _, index):
        if index % 10 == 0:
            observation, _ = self.probe.reset(seed=1)
            for _ in range(5):
                observation, *_ = self.probe.step(self.play(observation))


class HeldOut(OffPolicy):
    def __init__(self, make, test_env):
        super().__init__(make)
        self.test_env = test_env


class Slope(gym.Env):
    """Built without `gymnasium.make`, so it has no spec."""

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, width=1.0):
        self.width = width

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), float(action[0]) / self.width, True, False, {}
