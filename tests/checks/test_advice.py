"""A refusal's advice, followed as it is written, gives the plain loop's score."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import evaluate
from tests.checks.advice import code_in, refusal, run_from, settings_from
from tests.checks.test_same_action import Loop, Scatter, train
from tests.fakes import SEED, Corridor, Echo, identity, plain_loop, records, zeros

THREE_STEPS = {"num_episodes": 2, "max_episode_steps": 3, "clip_actions": False}


def plain_score(act, env):
    episodes = plain_loop(lambda: env, lambda obs: act(torch.tensor(obs)[None])[0].numpy(), 2, cap=3)
    return pytest.approx(np.mean([total for total, _ in episodes]), abs=1e-5)


def test_for_a_mean_and_a_log_std():
    def explore(loop, obs):
        return (3 * torch.normal(loop.net(obs), loop.spread(obs).exp()).tanh()).numpy()

    def all_but_the_noise(loop, obs):
        return 3 * loop.net(obs).tanh()

    message = refusal(train, Loop(explore, lambda loop, obs: (loop.net(obs), loop.spread(obs))))
    assert "selects it and does all that training does but the noise" in message
    assert "tanh(), then mul(3)" in refusal(train, Loop(explore, lambda loop, obs: loop.net(obs)))
    assert train(module := Loop(explore, all_but_the_noise)) == plain_score(module.act, Scatter())


def test_for_a_probability():
    net, space = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), gym.spaces.Discrete(2)
    settings = {"env_kwargs": {"space": space}, **THREE_STEPS}
    assert "compare a probability with 0.5" in refusal(evaluate, net, Scatter, **settings)
    result = evaluate(lambda obs: net(obs) > 0.5, Scatter, **settings)
    assert result.metrics["avg_reward"] == plain_score(lambda obs: net(obs) > 0.5, Scatter(space))


def test_for_a_planner_with_a_flag_of_its_own():
    class Planner:
        def act(self, obs, eval_mode=False):
            best = 1 + 1e-3 * torch.randn(len(obs), 2)
            return best if eval_mode else best + 2

    assert "We do not set `eval_mode`" in refusal(evaluate, Planner(), Scatter, **THREE_STEPS)
    result = evaluate(lambda obs: Planner().act(obs, eval_mode=True), Scatter, deterministic=False, **THREE_STEPS)
    assert result.metrics["avg_reward"] == pytest.approx(3, abs=0.02)


def test_for_a_state_that_is_sized_for_trainings_envs():
    class Player:
        def __init__(self):
            self.net, self.last = nn.Linear(6, 2), torch.ones(5, 2)

        def act(self, obs):
            self.last = self.net(torch.cat([obs, self.last], 1))
            return self.last

        def reset(self):
            self.last = torch.zeros(5, 2)

    player, returns = Player(), []
    rows = settings_from(refusal(evaluate, player, Scatter, **THREE_STEPS), "num_envs")
    result = evaluate(player, Scatter, **rows, **THREE_STEPS)
    for seed in (SEED, SEED + 1):
        player.last = torch.zeros(1, 2)
        ((total, _),) = plain_loop(Scatter, lambda obs: player.act(torch.tensor(obs)[None])[0].numpy(), 1, seed, cap=3)
        returns.append(total)
    assert result.returns == pytest.approx(returns, abs=1e-5)


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.model = nn.Linear(16, 4), nn.Linear(8, 2)

    def predict_action(self, obs):
        rows, _, _ = obs.shape
        return self.model(obs.reshape(rows, -1))


def test_for_an_agent_whose_method_samples():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.actor = nn.Linear(16, 2), nn.Linear(4, 2)

        def sample_action(self, obs):
            return torch.normal(self.actor(obs), 1)

        def action_size(self):
            return 2

    agent = Agent()
    assert refusal(evaluate, agent, Scatter, **THREE_STEPS).endswith("add 'actor' to its path.")
    assert evaluate(agent.actor, Scatter, **THREE_STEPS).metrics["avg_reward"] == plain_score(agent.actor, Scatter())
    assert "add 'sample_action' to" in refusal(evaluate, agent, Scatter, deterministic=False, **THREE_STEPS)


def test_a_network_is_not_offered_in_place_of_a_method_that_prepares_its_input():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(4, 2)

        def predict_action(self, batch):
            return self.model(batch["obs"] / 10)

    assert "add 'predict_action' to its path. That alone is not" in refusal(evaluate, Agent(), Scatter, **THREE_STEPS)


def test_for_a_method_that_takes_a_history():
    policy = Diffusion()
    message = refusal(evaluate, policy, Scatter, **THREE_STEPS)
    assert "add 'predict_action' to its path" in message
    assert "`n_obs_steps`" in message
    message = refusal(evaluate, policy.predict_action, Scatter, **THREE_STEPS)
    assert "`n_obs_steps`" in message
    assert "16" not in message
    assert evaluate(policy.predict_action, Scatter, n_obs_steps=2, **THREE_STEPS).metrics["avg_length"] == 3


def test_advice_that_two_ways_to_act_share_is_given_once():
    class Sac(nn.Module):
        def forward(self, obs):
            return obs[:, :2], obs[:, 2:]

        def get_action(self, obs):
            return obs[:, :2], obs[:, 2:], obs[:, :2]

    assert refusal(evaluate, Sac(), Scatter).count("returned a tuple") == 1


def test_the_layer_that_is_named_is_the_one_that_failed():
    policy = nn.Sequential(nn.Linear(4, 8), nn.Linear(16, 2))
    assert "The layer that failed takes 16" in refusal(evaluate, policy, Scatter)


def test_for_a_reward_of_several_parts():
    class TwoGoals(Scatter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.array([reward, 1.0]), *rest

    line = code_in(refusal(evaluate, lambda obs: obs[:, :2], TwoGoals, **THREE_STEPS), "gymnasium")
    result = evaluate(lambda obs: obs[:, :2], lambda: eval(line, {"gymnasium": gym, "env": TwoGoals()}), **THREE_STEPS)
    assert result.metrics["avg_reward"] - 3 == plain_score(lambda obs: obs[:, :2], Scatter())


def test_for_a_success_of_several_parts():
    class Stacks(Scatter):
        def step(self, action):
            return *super().step(action)[:4], {"success": np.array([True, self.np_random_seed % 2 == 0])}

    message = refusal(evaluate, lambda obs: obs[:, :2], Stacks, **THREE_STEPS)
    result = evaluate(lambda obs: obs[:, :2], Stacks, **settings_from(message, "success="), **THREE_STEPS)
    assert result.metrics["success_rate"] == 0.5


def test_for_episode_metrics_that_are_no_mapping():
    example = run_from(refusal(evaluate, identity, Echo, episode_metrics=[max]), "{")
    result = evaluate(lambda obs: obs[:, :2], Scatter, episode_metrics=example, **THREE_STEPS)
    best = []
    for episode in result.episodes:
        env = Scatter()
        paid = [env.reset(seed=episode.seed)[0][0], env.step(0)[0][0], env.step(0)[0][0]]
        best.append(max(paid))
    assert result.metrics["metrics/max_step_reward"] == pytest.approx(np.mean(best))


@pytest.mark.parametrize(("piece", "limit"), [("clip_actions=True", 5), ("clip_actions=False", np.inf)])
def test_for_actions_that_leave_the_box(piece, limit):
    def act(obs):
        return 20 * obs[:, :2]

    run = partial(evaluate, act, Scatter, num_episodes=2, max_episode_steps=3)
    result = run(**settings_from(refusal(run), piece))
    assert result.metrics["avg_reward"] == plain_score(lambda obs: act(obs).clamp(-limit, limit), Scatter())


def test_for_the_old_api_on_gymnasiums_base():
    class Old(Corridor):
        def reset(self):
            return super().reset()[0]

    signature, methods = code_in(refusal(evaluate, zeros, Old), "reset("), {}
    exec(f"def {signature}: return Corridor.reset(self, seed=seed, options=options)", {"Corridor": Corridor}, methods)
    result = evaluate(zeros, type("New", (Old,), methods), num_episodes=3)
    assert records(result) == plain_loop(Corridor, lambda _: 0, 3)


def test_for_an_async_env_whose_episodes_end_at_once():
    short = partial(Corridor, (1, 2, 1, 1))  # The rows then take turns at having just ended.

    def make(shared_memory=False):
        return gym.vector.AsyncVectorEnv([short] * 2, shared_memory=shared_memory)

    options = settings_from(refusal(evaluate, zeros, make, num_episodes=4), "shared_memory")
    result = evaluate(zeros, partial(make, **options), num_episodes=4)
    assert records(result) == plain_loop(short, lambda _: 0, 4)


@pytest.mark.parametrize("piece", ["policy_in_workers=", "num_workers="])
def test_for_on_step_with_workers(piece):
    run = partial(evaluate, zeros, Corridor, num_episodes=2, num_workers=1, policy_in_workers=True, on_step=id)
    assert records(run(**settings_from(refusal(run), piece))) == plain_loop(Corridor, lambda _: 0, 2)


def test_for_a_write_to_the_weights_in_mid_episode():
    class Counts(nn.Module):
        def __init__(self, write):
            super().__init__()
            self.count, self.write = nn.Parameter(torch.zeros(())), write

        def forward(self, obs):
            if (obs[:, 0] == 50).any():
                self.write(self.count)
            return zeros(obs)

    env = partial(Corridor, (60,))
    message = refusal(evaluate, Counts(lambda count: torch.add(count, 1, out=count)), env, num_episodes=2)
    policy = Counts(lambda count: getattr(count, code_in(message, "add"))(1))
    assert records(evaluate(policy, env, num_episodes=2)) == plain_loop(env, lambda _: 0, 2)
    assert policy.count == 0
