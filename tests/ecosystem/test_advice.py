"""The line that a refusal offers for another library's env or policy, run as printed, gives the plain loop's score."""

from functools import partial

import ale_py
import dm_env
import envpool
import gym as old_gym
import gymnasium
import numpy as np
import pytest
import shimmy
import torch
import torchrl.envs
from dm_control import suite
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from torchrl.envs import GymEnv, ParallelEnv, RewardClipping, SerialEnv, TransformedEnv, VecNormV2
from torchrl.modules import LSTMModule, set_recurrent_mode

from rl_eval_callback import evaluate
from tests.checks.advice import code_in, refusal, run_from, settings_from
from tests.ecosystem.oracles import assert_close, envpool_loop, lean, torchrl_loop
from tests.ecosystem.policies import call_on_tensordict, with_memory
from tests.ecosystem.stand_ins import IsaacLike, RslRlWrapper, approach
from tests.ecosystem.test_isaac import approach_loop
from tests.ecosystem.test_normalizers import KEY, actor, pendulum, torchrl_pendulum, torque
from tests.fakes import SEED, plain_loop, records

cartpole = partial(gymnasium.make, "CartPole-v1")
TORCHRL = vars(torchrl.envs)


class Gym26(old_gym.Env):
    observation_space, action_space = old_gym.spaces.Box(-np.inf, np.inf, (4,)), old_gym.spaces.Discrete(2)

    def __init__(self):
        self.game = cartpole()

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed=seed)

    def step(self, action):
        return self.game.step(action)


class Gym21(Gym26):
    next_seed = None

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        seed, self.next_seed = self.next_seed, None
        return self.game.reset(seed=seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.game.step(action)
        return observation, reward, terminated or truncated, info


class Gym25(Gym21):
    def reset(self, *, seed=None, return_info=False, options=None):
        return super().reset()


OLD_GYM = {
    "0.21": Gym21,
    "0.25": Gym25,
    "0.26": Gym26,
    "0.26, made by its id": lambda: old_gym.make("CartPole-v1", disable_env_checker=True),
}


@pytest.mark.parametrize("make", OLD_GYM.values(), ids=OLD_GYM)
def test_shimmys_line_for_the_old_gym(make):
    message = refusal(evaluate, lean, make)
    result = evaluate(lean, lambda: run_from(message, "shimmy", shimmy=shimmy, env=make()), num_episodes=3)
    assert records(result) == plain_loop(cartpole, lean, 3)


def test_shimmy_is_not_offered_for_spaces_that_it_cannot_convert():
    class Mixed(Gym26):
        action_space = gymnasium.spaces.Discrete(2)

    with pytest.raises(NotImplementedError):
        shimmy.GymV26CompatibilityV0(env=Mixed())
    assert "shimmy" not in refusal(evaluate, lean, Mixed)


def test_shimmys_line_for_dm_control():
    def make(random=None):
        return suite.load("cartpole", "balance", {"time_limit": 0.3, "random": random})

    def push(observation):
        return observation["position"][..., 2:] / 2

    expected = []
    for index in range(3):
        env, rewards = make(SEED + index), []
        step = env.reset()
        while not step.last():
            rewards.append((step := env.step(push(step.observation))).reward)
        expected.append((sum(rewards), len(rewards)))
    message = refusal(evaluate, push, make)
    result = evaluate(push, lambda: run_from(message, "shimmy", shimmy=shimmy, env=make()), num_episodes=3)
    assert_close(records(result), expected)


def test_shimmy_is_not_offered_for_a_dm_env_that_it_cannot_convert():
    class Bandit(dm_env.Environment):
        def reset(self):
            return dm_env.restart(np.zeros(1))

        def step(self, action):
            return dm_env.termination(1.0, np.zeros(1))

        def observation_spec(self):
            return dm_env.specs.Array((1,), float)

        action_spec = observation_spec

    with pytest.raises((AttributeError, AssertionError)):
        shimmy.DmControlCompatibilityV0(Bandit())
    assert "shimmy" not in refusal(evaluate, lean, Bandit)


@pytest.mark.parametrize("options", [{}, {"episodic_life": True}, {"reward_clipping": False, "episodic_life": True}])
def test_ales_line(options):
    def fire(observations):
        return np.ones(len(observations), int)

    gymnasium.register_envs(ale_py)
    game = "ALE/SpaceInvaders-v5"
    env, rewards, done = gymnasium.make_vec(game, 1, reward_clipping=False), [], False
    env.reset(seed=SEED)
    while not done:
        _, reward, terminated, truncated, _ = env.step(np.array([1]))
        rewards, done = [*rewards, reward[0]], terminated[0] or truncated[0]

    message = refusal(evaluate, fire, lambda: gymnasium.make_vec(game, 1, **options))
    advised = run_from(message, "gymnasium.make_vec", gymnasium=gymnasium, env_id=game, num_envs=1)
    assert records(evaluate(fire, advised, num_episodes=1)) == [(sum(rewards), len(rewards))]


def test_envpools_line():
    message = refusal(evaluate, lean, lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    make = run_from(message, "lambda", envpool=envpool, task="CartPole-v1")
    assert records(evaluate(lean, make, num_episodes=5, num_envs=2)) == envpool_loop("CartPole-v1", lean, 5)


def test_envpools_option_for_whole_games():
    def fire(observations):
        return np.ones(len(observations), int)

    def make(num_envs, seed, episodic_life=True):
        return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=num_envs, seed=seed, episodic_life=episodic_life)

    options = settings_from(refusal(evaluate, fire, make, num_episodes=1), "episodic_life")
    assert records(evaluate(fire, partial(make, **options), num_episodes=1)) == envpool_loop(
        "SpaceInvaders-v5", fire, 1
    )


def test_sb3s_line_for_a_monitor():
    wrap = partial(gymnasium.wrappers.ClipReward, min_reward=0, max_reward=0.5)
    message = refusal(evaluate, lean, lambda: DummyVecEnv([lambda: wrap(cartpole())]))
    make = partial(run_from, message, "wrap", wrap=wrap, Monitor=Monitor, gymnasium=gymnasium, env_id="CartPole-v1")
    assert records(evaluate(lean, lambda: DummyVecEnv([make] * 2), num_episodes=3)) == plain_loop(cartpole, lean, 3)


def test_torchrls_line_for_a_reward_transform():
    def push(observations):
        return torch.nn.functional.one_hot(lean(observations), 2)

    make_env, clipping = partial(GymEnv, "CartPole-v1"), partial(RewardClipping, 0, 0.5)
    message = refusal(evaluate, lean, lambda: SerialEnv(2, lambda: TransformedEnv(make_env(), clipping())))

    def make():
        return run_from(message, "TransformedEnv", **TORCHRL, n=1, make_env=make_env, transform=clipping())

    policy = type(actor)(push, KEY, ["action"])
    expected = torchrl_loop(make_env, policy, 3)
    assert records(evaluate(policy, make, num_episodes=3)) == expected


def assert_scored_with_its_statistics(training):
    training.set_seed(0)
    training.rollout(15)
    frozen = training.transform.frozen_copy()
    loc, scale = (each["observation"].reshape(3).numpy() for each in (frozen.loc, frozen.scale))
    result = evaluate(torque, pendulum, normalizer=training, num_episodes=3, clip_actions=False)
    training.close()
    assert_close(records(result), plain_loop(pendulum, lambda observation: torque((observation - loc) / scale), 3))


def test_torchrls_line_for_statistics_that_we_can_copy():
    message = refusal(evaluate, torque, pendulum, normalizer=VecNormV2(KEY, stateful=False))
    transform = run_from(message, "VecNormV2", VecNormV2=VecNormV2, in_keys=KEY)
    assert_scored_with_its_statistics(TransformedEnv(torchrl_pendulum(), transform))


def test_torchrls_line_for_statistics_in_sub_envs():
    hidden = SerialEnv(2, lambda: TransformedEnv(torchrl_pendulum(), VecNormV2(KEY)))
    message = refusal(evaluate, torque, pendulum, normalizer=hidden)
    names = TORCHRL | {"ParallelEnv": partial(ParallelEnv, mp_start_method="fork"), "make_env": torchrl_pendulum}
    assert_scored_with_its_statistics(run_from(message, "TransformedEnv", **names, n=1, transform=VecNormV2(KEY)))


def test_torchrls_line_for_the_recurrent_mode():
    def build(**options):
        torch.manual_seed(0)
        return with_memory(LSTMModule, None, **options)

    def make():
        return gymnasium.wrappers.TransformAction(pendulum(), lambda action: action[:1], space)

    space = gymnasium.spaces.Box(-9, 9, (2,))
    message = refusal(evaluate, build(default_recurrent_mode=True), make)
    assert code_in(message, "default_") == "default_recurrent_mode"
    policy, expected = build(), []
    for index in range(3):
        env, state, rewards = make(), None, []
        env.action_masks, observation = lambda: True, env.reset(seed=SEED + index)[0]
        for _ in range(20):
            with torch.no_grad():
                action, state = call_on_tensordict(policy, env, torch.tensor(observation), state)
            observation, reward, *_ = env.step(action)
            rewards.append(reward)
        expected.append((sum(rewards), 20))
    assert_close(records(evaluate(policy, make, num_episodes=3)), expected)

    # The loss still sees whole sequences, as it did before.
    steps = TensorDict(observation=torch.randn(1, 5, 3), is_init=torch.zeros(1, 5, 1, dtype=bool), batch_size=[1, 5])
    with run_from(message, "set_recurrent_mode", set_recurrent_mode=set_recurrent_mode):
        actions = policy(steps.clone())["action"]
    assert torch.equal(actions, build(default_recurrent_mode=True)(steps)["action"])


def test_rsl_rls_attribute_for_the_wrapped_env():
    def keeping_it_in(name):
        class Wrapper(RslRlWrapper):
            def __init__(self):
                vars(self).update({name: IsaacLike(3)}, num_envs=3, num_actions=1)

            def __getattr__(self, wanted):
                return object.__getattribute__(self, name if wanted == "env" else wanted)

        return Wrapper

    name = code_in(refusal(evaluate, approach, keeping_it_in("simulator")), "env")
    assert records(evaluate(approach, keeping_it_in(name), num_episodes=3)) == approach_loop(3)
