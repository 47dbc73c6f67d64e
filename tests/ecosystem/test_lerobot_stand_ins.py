"""Policies with LeRobot's conventions on the real PushT, held to a loop that calls `reset` and `select_action`."""

from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from tests.ecosystem.lerobot_stand_ins import ACTION, ENV_STATE, STATE, ACTLike, DiffusionLike
from tests.ecosystem.oracles import assert_close
from tests.fakes import SEED
from tests.training import callback, fit

EPISODES, STEPS = 3, 13  # Episodes end inside a chunk, so a missed reset would show in the next.
POLICIES = {"act": ACTLike, "act ensemble": partial(ACTLike, 1, 0.01), "diffusion": DiffusionLike}
# Few pushes of an untrained policy reach the block, so the reward alone would tell little.
METRICS = {"aim": lambda episode: episode["action"].abs().sum()}


def pusht():
    """In the range from -1 to 1, for which LeRobot has processors outside the policy."""
    env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos", max_episode_steps=STEPS)
    env = gym.wrappers.ClipAction(gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)))
    return gym.wrappers.TransformObservation(env, lambda obs: {key: obs[key] / 256 - 1 for key in obs}, None)


def renamed(obs):
    return {STATE: obs["agent_pos"], ENV_STATE: obs["environment_state"]}


def renaming_pusht():
    env = pusht()
    return gym.wrappers.TransformObservation(env, renamed, gym.spaces.Dict(renamed(env.observation_space)))


def own_loop(policy):
    found = []
    for seed in range(SEED, SEED + EPISODES):
        env, total, aim = renaming_pusht(), 0.0, 0.0
        observation, _ = env.reset(seed=seed)
        torch.manual_seed(seed)
        policy.reset()
        for _ in range(STEPS):
            action = policy.select_action({key: torch.tensor(x[None]).float() for key, x in observation.items()})[0]
            observation, reward, *_ = env.step(action.numpy())
            total, aim = total + reward, aim + action.abs().sum().item()
        found.append((total, aim))
    return found


def scores(result):
    return [(each.reward, each.info["aim"]) for each in result.episodes]


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("renames", ["env", "policy"])
def test_renaming_the_keys_is_all_the_glue(name, renames):
    policy = POLICIES[name]()
    # Rows share a generator, so only a single one draws as the plain loop does.
    settings = {"deterministic": False, "num_envs": 1} if name == "diffusion" else {"num_envs": 2}
    forms = {"env": (policy, renaming_pusht), "policy": (lambda obs: policy.select_action(renamed(obs)), pusht)}
    result = evaluate(*forms[renames], num_episodes=EPISODES, episode_metrics=METRICS, **settings)
    assert_close(scores(result), own_loop(policy))


def test_diffusion_must_be_allowed_to_sample_and_then_repeats_itself():
    play = partial(evaluate, POLICIES["diffusion"](), renaming_pusht, num_episodes=EPISODES, episode_metrics=METRICS)
    with pytest.raises(EvalError, match="deterministic=False"):
        play()
    assert scores(play(deterministic=False)) == scores(play(deterministic=False))


class Imitates(L.LightningModule):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def training_step(self, batch, batch_idx):
        assert all(each.training for each in self.modules())  # `select_action` switches to eval mode.
        return self.policy(batch)[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        shapes = {STATE: (4, 2), ENV_STATE: (4, 16), ACTION: (4, 8, 2)}
        return iter([{key: torch.rand(shapes[key]) for key in shapes} | {"action_is_pad": torch.eye(4, 8) > 0}] * 2)


def test_the_callback_scores_act_between_training_steps():
    module = Imitates(POLICIES["act"]())
    evaluation = callback(
        renaming_pusht, policy="policy", num_episodes=EPISODES, episode_metrics=METRICS, every_n_steps=1
    )
    aims = fit(module, evaluation, max_steps=2).logger.column("eval/metrics/aim")
    assert len(set(aims)) == 3
    assert_close(scores(evaluation.result), own_loop(module.policy))
