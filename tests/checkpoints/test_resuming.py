"""A resume carries on with what the policy and the normalizer had learned, and with nothing else."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import restore_normalizer
from tests.checkpoints.doors import Tested
from tests.checkpoints.test_checkpoints import Explores, make_pendulum
from tests.commands import KEY
from tests.training import callback, fit

NAMED = {"policy": "head", "normalizer": "moments"}
WHERE = pytest.mark.parametrize("settings", [{}, NAMED], ids=["inside the policy", "named normalizer"])


@pytest.fixture(autouse=True)
def no_warning_of_a_loss():
    warnings.filterwarnings("error", ".*same_as_scored")


class Moments:
    def __init__(self, clip=100.0):
        self.mean, self.count, self.clip = np.zeros(1, np.float32), 0, clip

    def update(self, value):
        self.count += 1
        self.mean += (value - self.mean) / self.count

    def normalize(self, obs):
        return (obs - torch.tensor(self.mean)).clamp(max=self.clip)


class Averages(Tested):
    """After `n` steps its mean is that of 0 to `n - 1`."""

    def __init__(self, clip=100.0):
        super().__init__()
        self.moments = Moments(clip)

    def head(self, obs):
        return obs

    def forward(self, obs):
        return self.moments.normalize(obs)

    def learn(self):
        self.moments.update(self.global_step)


def train(module, steps, ckpt_path=None, **settings):
    saver = ModelCheckpoint(".", monitor="eval/avg_reward", mode="max", save_last=True, enable_version_counter=False)
    fit(module, callback(**settings), saver, max_steps=steps, ckpt_path=ckpt_path)
    return module


def resumed(make, **settings):
    train(make(), 3, **settings)
    return train(make(), 5, "last.ckpt", **settings)


def statistics(module):
    return module.moments.mean.tolist(), module.moments.count


@WHERE
def test_a_resumed_run_has_the_statistics_of_an_unbroken_one_and_goes_on_storing_them(settings):
    assert statistics(resumed(Averages, **settings)) == ([2], 5)
    assert statistics(train(Averages(), 7, "last.ckpt", **settings)) == statistics(train(Averages(), 7)) == ([3], 7)


@WHERE
@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
@pytest.mark.parametrize("is_in_the_constructor", [False, True])
def test_the_object_may_be_made_in_any_hook(hook, is_in_the_constructor, settings):
    def make():
        module = type("Late", (Averages,), {hook: lambda self, **_: setattr(self, "moments", Moments())})()
        is_in_the_constructor or delattr(module, "moments")
        module.validation_step = None
        return module

    assert statistics(resumed(make, **settings)) == ([2], 5)


def test_a_hook_that_blanks_the_values_at_each_start_does_not_undo_it():
    class Blanks(Averages):
        def on_train_start(self):
            self.moments.mean, self.moments.count = np.zeros(1, np.float32), 0

    assert statistics(resumed(Blanks)) == ([2], 5)


@WHERE
@pytest.mark.parametrize("hook", ["on_load_checkpoint", "on_fit_start", "on_train_start"])
def test_what_the_modules_own_hook_has_restored_is_not_overridden(hook, settings):
    def restore(self, *_):
        self.moments.mean, self.moments.count = np.float32([9]), 8

    train(Averages(), 3, **settings)
    warnings.filterwarnings("ignore", ".*same_as_scored")
    module = train(type("Restores", (Averages,), {hook: restore})(), 4, "last.ckpt", **settings)
    assert statistics(module) == (pytest.approx([(8 * 9 + 3) / 9]), 9)


def test_the_recipe_that_restores_the_normalizer_by_hand_still_works():
    class Restores(Averages):
        def on_load_checkpoint(self, checkpoint):
            restore_normalizer(checkpoint, self.moments)

    assert statistics(resumed(Restores, **NAMED)) == ([2], 5)


@WHERE
@pytest.mark.parametrize("is_made_in_setup", [False, True])
def test_a_value_that_training_never_changed_is_the_new_modules_own(is_made_in_setup, settings):
    class MadeInSetup(Averages):
        def __init__(self, clip=100.0):
            super().__init__()
            self.make = lambda: Moments(clip)
            del self.moments

        def setup(self, stage):
            self.moments = self.make()

    cls = MadeInSetup if is_made_in_setup else Averages
    train(cls(), 3, **settings)
    module = train(cls(clip=50.0), 5, "last.ckpt", **settings)
    assert (statistics(module), module.moments.clip) == (([2], 5), 50)


def test_whoever_else_holds_the_array_sees_it_restored():
    train(Averages(), 3)
    held = (module := Averages()).moments.mean
    assert train(module, 5, "last.ckpt").moments.mean is held


def test_statistics_that_the_first_fetch_moves_carry_on_from_the_stored_ones():
    class Collects(Averages):
        def learn(self):
            pass

        def train_dataloader(self):
            return (self.moments.update(self.moments.count) or 0 for _ in range(99))

    stored = train(Collects(), 3).moments.count
    mean, count = statistics(train(Collects(), 5, "last.ckpt"))
    assert count > stored
    assert mean == [(count - 1) / 2]


def test_memory_is_neither_stored_nor_restored():
    class Remembers(Averages):
        def __init__(self):
            super().__init__()
            self.reset()

        def reset(self):
            self.state, self.queue = {"hidden": 0.0}, []

        def forward(self, obs):
            self.queue.append(obs)
            self.state["hidden"] = self.state["hidden"] + obs
            return super().forward(obs) + self.state["hidden"] + len(self.queue)

        def learn(self):
            super().learn()
            self(torch.ones(3, 1))

    train(Remembers(), 3)
    assert set(torch.load("last.ckpt")["callbacks"][KEY]["policy_arrays"]) == {
        "module.moments.mean",
        "module.moments.count",
    }
    (module := Remembers()).is_done = True
    assert (train(module, 5, "last.ckpt").state, module.queue, statistics(module)) == ({"hidden": 0}, [], ([1], 3))


def test_the_size_of_a_buffer_is_not_restored_without_its_entries():
    class Buffer:
        def __init__(self):
            self.entries, self.size = np.zeros(100_000), 0

    class WarmsUp(Averages):
        def __init__(self):
            super().__init__()
            self.buffer = Buffer()

        def forward(self, obs):
            return super().forward(obs) * (self.buffer.size >= 2)

        def learn(self):
            self.buffer.entries[self.buffer.size] = 1
            self.buffer.size += 1

    train(WarmsUp(), 3)
    with pytest.warns(UserWarning, match=r"`module\.buffer\.size` was not restored"):
        buffer = train(WarmsUp(), 5, "last.ckpt").buffer
    assert buffer.size == buffer.entries.sum() == 2


def test_what_has_no_place_is_pointed_out_and_kept_for_a_later_resume():
    class Renamed(Averages):
        def __init__(self):
            super().__init__()
            self.others = vars(self).pop("moments")

        def forward(self, obs):
            return self.others.normalize(obs)

        def learn(self):
            pass

    train(Averages(), 3)
    with pytest.warns(UserWarning, match=r"`module\.moments\.mean`.*Later checkpoints keep it"):
        train(Renamed(), 4, "last.ckpt")
    (module := Averages()).is_done = True
    with warnings.catch_warnings(action="ignore"):
        assert statistics(train(module, 5, "last.ckpt")) == ([1], 3)


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_each_sub_env_gets_its_own_statistics_back(vector):
    def make():
        module = Explores()
        module.envs = vector([make_pendulum] * 2)
        module.envs.reset(seed=0)
        return module

    def tables(module):
        found = [(each.mean.tolist(), each.var.tolist(), each.count) for each in module.envs.get_attr("obs_rms")]
        module.envs.close()
        return found

    settings = {"env": make_pendulum, "policy": "net", "normalizer": "envs"}
    stopped = tables(train(make(), 3, **settings))
    assert stopped[0] != stopped[1]
    assert tables(train(make(), 3, "last.ckpt", **settings)) == stopped


class OnTheModule(Tested):
    """Its statistics lie beside a ring buffer, whose size the policy's code names as well."""

    def __init__(self):
        super().__init__()
        self.mean, self.count, self.epsilon = np.zeros(1, np.float32), 0, 1.0
        self.ring, self.size, self.seen, self.rewards = np.zeros(100), 0, [], []

    def forward(self, obs, explores=False):
        self.epsilon *= 0.5
        if explores and self.size > 50:
            self.seen.append(obs)
        return obs - torch.tensor(self.mean)

    def learn(self):
        self.ring[self.size], self.size = self.global_step, self.size + 1
        latest = self.ring[self.size - 1]
        total = self.count + 1
        self.mean = self.mean + np.float32(latest - self.mean) / total
        self.count = total
        self.seen.append(self(torch.ones(1)))
        self.rewards.append(1.0)


def test_the_count_of_a_mean_on_the_module_comes_back_and_the_parts_of_a_buffer_do_not():
    module = resumed(OnTheModule)
    assert (module.mean.tolist(), module.count, module.epsilon) == ([2], 5, 0.5**5)
    assert (module.size, len(module.seen), len(module.rewards)) == (2, 2, 2)


def test_a_count_that_the_policy_divides_by_comes_back_although_a_buffer_lies_beside_it():
    class Agent:
        def __init__(self):
            self.sum, self.n, self.replay = np.zeros(1, np.float32), 0, np.zeros(100_000)

        def act(self, obs):
            return obs - torch.tensor(self.sum / max(self.n, 1))

    class Holds(Tested):
        def __init__(self):
            super().__init__()
            self.agent = Agent()

        def learn(self):
            self.agent.sum, self.agent.n = self.agent.sum + 2, self.agent.n + 1

    agent = resumed(Holds, policy="agent").agent
    assert (agent.sum.tolist(), agent.n) == ([10], 5)


@pytest.mark.parametrize("placeholder", [None, 0.0])
def test_a_setting_that_setup_gives_is_the_new_runs_own(placeholder):
    class Noisy(Averages):
        def __init__(self, noise):
            super().__init__()
            self.noise, self.wanted = placeholder, noise

        def setup(self, stage):
            self.noise = self.wanted

        def forward(self, obs, explores=False):
            return super().forward(obs) + (self.noise if explores else 0)

    train(Noisy(0.1), 3)
    assert train(Noisy(0.5), 5, "last.ckpt").noise == 0.5
