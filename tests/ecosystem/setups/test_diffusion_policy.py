"""diffusion_policy: an averaged copy plans a chunk from noise and two observations, and holds its own normalizer."""

import copy

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rl_eval_callback import EvalError, RLEvalCallback, evaluate
from tests.ecosystem.setups.oracle import EPISODES, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import demonstrations, mlp

HORIZON, OBS_STEPS, ACTION_STEPS = 8, 2, 4


class LinearNormalizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.params_dict = nn.ParameterDict()

    def fit(self, data):
        for key, values in data.items():
            low, high = values.flatten(0, 1).aminmax(dim=0)
            self.params_dict[key] = nn.ParameterDict({"scale": 2 / (high - low), "offset": (high + low) / (low - high)})
        self.requires_grad_(False)

    def normalize(self, data):
        return {key: x * self.params_dict[key]["scale"] + self.params_dict[key]["offset"] for key, x in data.items()}

    def unnormalize(self, key, x):
        return (x - self.params_dict[key]["offset"]) / self.params_dict[key]["scale"]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.normalizer = mlp(HORIZON + OBS_STEPS * 3 + 1, HORIZON, nn.Mish), LinearNormalizer()

    def velocity(self, plan, obs, time):
        return self.model(torch.cat([plan.flatten(1), obs[:, :OBS_STEPS].flatten(1), time], 1))[..., None]

    def denoise(self, plan, obs):
        for time in (0.0, 0.5):
            plan = plan + 0.5 * self.velocity(plan, obs, torch.full((len(obs), 1), time))
        return self.normalizer.unnormalize("action", plan.clamp(-1, 1))

    def predict_action(self, obs_dict):
        obs = self.normalizer.normalize(obs_dict)["obs"]
        plan = self.denoise(torch.randn(size=(len(obs), HORIZON, 1), dtype=obs.dtype, generator=None), obs)
        return {"action": plan[:, OBS_STEPS - 1 : OBS_STEPS - 1 + ACTION_STEPS], "action_pred": plan}

    def compute_loss(self, batch):
        batch = self.normalizer.normalize(batch)
        noise, time = torch.randn_like(batch["action"]), torch.rand(len(batch["obs"]), 1)
        velocity = self.velocity(noise.lerp(batch["action"], time[..., None]), batch["obs"], time)
        return (velocity - (batch["action"] - noise)).square().mean()


class Workspace(L.LightningModule):
    def __init__(self):
        super().__init__()
        obs, action = (torch.tensor(column).view(-1, HORIZON, column.shape[-1]) for column in demonstrations()[:2])
        self.model, self.dataset = Policy(), TensorDataset(obs, action)
        self.model.normalizer.fit({"obs": obs, "action": action})
        self.ema_model = copy.deepcopy(self.model).eval().requires_grad_(False)

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=16, shuffle=True)

    def training_step(self, batch):
        return self.model.compute_loss({"obs": batch[0], "action": batch[1]})

    def on_train_batch_end(self, *_):
        for average, weight in zip(self.ema_model.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight.data, 0.2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), 1e-2)


class WithAct(Workspace):
    def act(self, obs):
        return self.ema_model.predict_action({"obs": obs})


SETTINGS = {"n_obs_steps": OBS_STEPS, "n_action_steps": ACTION_STEPS, "deterministic": False, "num_episodes": EPISODES}


def episode_noise():
    """`[episodes, plans, HORIZON, 1]`. Noise follows from the seed and the step, so a policy that plays it shows it."""

    def played(half):
        def draw(obs):
            return torch.randn(len(obs), HORIZON, 1)[:, half]

        result = evaluate(draw, "Pendulum-v1", clip_actions=False, trajectories=True, **SETTINGS)
        return torch.stack([episode["action"].view(-1, ACTION_STEPS, 1) for episode in result.trajectories])

    return torch.cat([played(slice(ACTION_STEPS)), played(slice(ACTION_STEPS, None))], 2)


def test_the_average_is_refused_with_its_method_and_what_that_lacks():
    with pytest.raises(EvalError, match=r"add 'predict_action' .* such as a dict, name a method in `policy`"):
        fit(Workspace(), RLEvalCallback("Pendulum-v1", policy="ema_model", **SETTINGS))


def test_a_method_that_names_the_observation_plays_the_averages_chunks():
    module, noise = WithAct(), iter(episode_noise())
    result = fit(module, RLEvalCallback("Pendulum-v1", policy="act", **SETTINGS))

    def play(env, obs):
        history, policy = [obs, obs], module.ema_model
        for start in next(noise):
            seen = policy.normalizer.normalize({"obs": torch.tensor(np.stack(history[-OBS_STEPS:]))[None]})
            for action in policy.denoise(start[None], seen["obs"])[0, 1 : 1 + ACTION_STEPS]:
                yield (step := env.step(action.numpy()))
                history.append(step[0])

    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), play))
