"""Neither a name nor a size decides a score."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, evaluate
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.workers.snapshot import opened, snapshot
from tests.fakes import Corridor, Echo, TensorCorridor, zeros
from tests.remembering import Digits, alone, alone_on_a_copy, close_to, played


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize("name", ["frozen", "update", "update_stats", "read_only", "train_mode", "anything"])
def test_a_flag_keeps_its_value_whatever_it_is_called(name, value):
    class Robot(nn.Module):
        def forward(self, obs):
            return obs * (2 if getattr(self, name) else 3)

    robot = Robot()
    setattr(robot, name, value)
    assert evaluate(robot, Echo, num_episodes=1).metrics["avg_reward"] == (2 if value else 3)


@pytest.mark.parametrize("name", ["Module", "LightningModule"])
def test_the_users_own_class_may_have_the_name_of_its_base(name):
    policy = type(name, (nn.Module,), {"forward": lambda self, obs: obs * 2})()
    assert evaluate(policy, Echo, num_episodes=1).metrics["avg_reward"] == 2


@pytest.mark.parametrize("name", ["ActionScaler", "RunningMeanStd", "ObsNormalizer", "Filter"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_smoothing_layer_is_memory_whatever_its_class_is_called(name, rows):
    def forward(self, actions):
        self.mean = (self.mean + actions) / 2
        return self.mean

    def reset(self):
        self.mean = torch.zeros(1)

    layer = type(name, (nn.Module,), {"forward": forward, "reset": reset})()
    layer.reset()
    policy = nn.Sequential(nn.Linear(2, 1), layer)
    assert played(policy, num_envs=rows) == close_to(alone(policy, layer.reset))
    layer.reset()
    del type(layer).reset
    with pytest.raises(EvalError, match="keeps state between calls"):
        played(policy, num_envs=rows)


@pytest.mark.parametrize("name", ["Memory", "RunningMeanStd"])
@pytest.mark.parametrize("rows", [1, 3])
def test_statistics_are_held_still_whatever_their_class_is_called(name, rows):
    def forward(self, obs):
        centred = obs - self.hidden
        self.t += len(obs)
        self.hidden += centred.sum(0) / self.t
        return centred

    layer = type(name, (nn.Module,), {"forward": forward})()
    layer.hidden, layer.t = torch.tensor([4.0, 6.0]), 10
    policy = nn.Sequential(layer, nn.Linear(2, 1))
    assert played(policy, num_envs=rows) == close_to(alone(lambda obs: policy[1](obs - torch.tensor([4.0, 6.0]))))
    assert (layer.hidden.tolist(), layer.t) == ([4, 6], 10)


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs, state=None: obs[:, :1],
        lambda obs, state=None: (obs if state is None else obs + state)[:, :1],
        lambda obs, state="idle": obs[:, :1] * (state == "idle"),
        lambda obs, h=0.1: obs[:, :1] * h,
        lambda obs, hidden=64: obs[:, :1] * hidden,
        lambda obs, memory=None, mask=None: obs[:, :1],
        lambda obs, sample=3: obs[:, :1] * sample,
    ],
)
def test_an_optional_parameter_that_means_something_else_is_left_alone(policy):
    assert played(policy) == close_to(alone(policy))


class Masked(gym.Env):
    """Pays the action. Only 0 and 1 are legal."""

    observation_space, action_space = Echo.observation_space, gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {}


def scores(obs):
    return obs * torch.arange(3)


@pytest.mark.parametrize(
    ("policy", "action"),
    [
        (lambda obs, mask: scores(obs) - 1e9 * (1 - mask), 1),
        (lambda obs, mask: scores(obs).masked_fill(~mask, -1e9), 1),
        (lambda obs, mask: scores(obs) + mask.log().clamp(min=-1e9), 1),
        (lambda obs, mask=None: scores(obs) if mask is None else scores(obs) - 1e9 * (1 - mask), 1),
        (lambda obs, mask=None: scores(obs) if mask is None else scores(obs).masked_fill(mask, 0), 2),
        (lambda obs, mask=None: scores(obs) if mask is None else scores(obs).masked_fill(mask, 9), 2),
        (lambda obs, mask=None: scores(obs if mask is None else obs * mask.reshape(obs.shape)), 2),
    ],
)
def test_a_mask_is_given_only_where_it_is_used_as_one_and_in_the_type_that_works(policy, action):
    assert evaluate(policy, Masked, num_episodes=2).metrics["avg_reward"] == action


def whole_numbers():
    space = gym.spaces.Box(0, 9, (2,), np.int64)
    return gym.wrappers.TransformObservation(Digits(), lambda obs: obs.astype(np.int64), space)


def test_an_integer_box_serves_a_linear_layer_and_an_embedding():
    linear, table = nn.Linear(2, 1), nn.EmbeddingBag(10, 1)
    assert played(linear, whole_numbers) == close_to(alone(linear))
    assert played(table, whole_numbers) == close_to(alone(table, env=whole_numbers))


@pytest.mark.parametrize("keeps_the_backup", [False, True])
def test_weights_that_are_swapped_through_a_scratch_list_are_no_memory(keeps_the_backup):
    class Averaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.averages, self.backup = nn.Linear(2, 1), [torch.ones(1, 2), torch.zeros(1)], []

        def forward(self, obs):
            self.backup[:] = [weight.data.clone() for weight in self.parameters()]
            self.load(self.averages)
            actions = self.net(obs)
            self.load(self.backup)
            if not keeps_the_backup:
                self.backup.clear()
            return actions

        def load(self, values):
            for weight, value in zip(self.parameters(), values, strict=True):
                weight.data.copy_(value)

    policy = Averaged()
    weights = policy.net.weight.clone()
    assert played(policy) == alone(lambda obs: obs.sum(1, keepdim=True))
    assert torch.equal(policy.net.weight, weights)
    assert policy.backup == []


@pytest.mark.parametrize("count", [2, 256, 257, 5000])
def test_any_number_of_heads_in_a_plain_dict_is_played_in_eval_mode(count):
    heads = dict.fromkeys(range(count - 1), nn.Identity()) | {"used": nn.BatchNorm1d(2, eps=1e-12)}
    assert played(lambda obs: heads["used"](obs)[:, :1]) == close_to(alone(lambda obs: obs[:, :1]))
    assert (heads["used"].training, heads["used"].running_mean.tolist()) == (True, [0, 0])


@pytest.mark.parametrize("size", [10, 2**18 + 1])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_memory_in_a_ring_buffer_of_any_size_is_blanked(size, zeros):
    class Ring:
        def __init__(self):
            self.frames, self.at = zeros((size, 3)), 0

        def reset(self):
            self.frames[:], self.at = 0, 0

        def __call__(self, obs):
            self.frames[self.at, : len(obs)] = obs[:, 0]
            self.at += 1
            return torch.as_tensor(self.frames[:10, : len(obs)].sum(0))[:, None]

    policy = Ring()
    policy(torch.ones(3, 2))
    assert played(policy) == alone_on_a_copy(policy)
    assert (policy.frames.sum(), policy.at) == (3, 1)


class Container:
    """As d3rlpy's algorithms do."""

    def __init__(self):
        self._modules, self._parameters = Parts(), None

    def __call__(self, obs):
        return self._modules.policy(obs)


class Parts:
    def __init__(self):
        self.policy = nn.Sequential(nn.Linear(2, 1), nn.Dropout())


def in_a_snapshot(policy, obs):
    with opened(snapshot(Agent.of(policy))) as agent:
        return agent.policy(obs)


def test_an_attribute_called_modules_need_not_be_torchs():
    policy = Container()
    linear = policy._modules.policy[0]
    assert played(policy) == close_to(alone(linear))
    policy._modules.policy.eval()
    assert torch.equal(in_a_snapshot(policy, torch.ones(1, 2)), linear(torch.ones(1, 2)))


@pytest.mark.parametrize(
    "read",
    [
        lambda self: sum(each.mean() for each in self.buffers()),
        lambda self: sum(each.mean() for _, each in self.named_buffers()),
        lambda self: sum(each.mean() for each in self.state_dict().values()),
        lambda self: sum(each.mean() for each in self._buffers.values()),
        lambda self: sum(each.mean() for each in vars(self)["_buffers"].values()),
    ],
)
def test_a_large_buffer_that_is_read_without_its_name_reaches_a_worker(read):
    class Tabled(nn.Module):
        def forward(self, obs):
            return obs * read(self)

    policy = Tabled()
    policy.register_buffer("table", torch.full((10**5,), 2.0))
    assert in_a_snapshot(policy, torch.ones(1)).item() == 2


def single_and_batched(single, batched, **settings):
    envs = partial(Corridor, info=single), partial(TensorCorridor, info=batched)
    return [evaluate(zeros, env, num_episodes=1, num_envs=1, **settings).episodes[0] for env in envs]


@pytest.mark.parametrize("at", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:`info_keys` names")
def test_the_max_of_an_info_key_that_holds_a_nan_is_nan_in_any_env(at):
    episodes = single_and_batched(
        lambda t, _: {"speed": np.nan if t == at else t},
        lambda t, _: {"speed": torch.where(t == at, torch.nan, t)},
        info_keys={"speed": "max"},
    )
    assert [np.isnan(episode.info["speed"]) for episode in episodes] == [True, True]


def test_an_info_key_that_is_always_nan_is_not_called_unreported():
    with pytest.warns(UserWarning, match="no episode has reported a finite value for it"):
        evaluate(zeros, partial(Corridor, info=lambda *_: {"speed": np.nan}), num_episodes=1, info_keys=["speed"])


def test_success_may_change_its_key_within_an_episode_in_any_env():
    def info(t, length):
        return {"success" if t == 1 else "is_success": t == length}

    assert [(each.success, each.success_once) for each in single_and_batched(info, info)] == [(True, True)] * 2
