"""Statistics that no state dict holds go with their checkpoint, and those that nothing applies are refused."""

import json
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import EvalError
from rl_eval_callback.cli import main
from tests.fakes import Echo, identity
from tests.training import Climber, Validated, callback, fit, trainer_with


class Moments:
    def __init__(self):
        self.mean, self.count = np.zeros(1, np.float32), 0

    def update(self, shift):
        self.mean += shift
        self.count += 1

    def normalize(self, obs):
        return torch.as_tensor(np.asarray(obs) - self.mean)


class PixelMoments(Moments):
    def __init__(self):
        self.mean, self.count = np.zeros((3, 224, 224), np.float32), 0
        self.replay = np.zeros_like(self.mean)

    def update(self, shift):
        super().update(shift)
        self.replay += 1

    def normalize(self, obs):
        return torch.as_tensor(np.asarray(obs) - self.mean.max())


class Centres(Validated):
    """On `Echo` it scores `gain * (1 - mean)`. The mean moves by `shifts` in turn."""

    def __init__(self, shifts=(-4, 3, 3), gain=1):
        super().__init__()
        self.moments, self.shifts, self.gain = Moments(), shifts, np.float32([gain])

    def forward(self, obs):
        return self.moments.normalize(obs) * torch.as_tensor(self.gain)

    def training_step(self, batch, batch_idx):
        self.moments.update(self.shifts[self.global_step])
        return super().training_step(batch, batch_idx)


def best_of(module, **settings):
    saver, evaluation = (
        ModelCheckpoint(".", monitor="eval/avg_reward", mode="max"),
        callback(every_n_steps=1, **settings),
    )
    return fit(module, evaluation, saver, max_steps=3), saver.best_model_path


def validated(trainer, module, path):
    return trainer.validate(module, ckpt_path=path, verbose=False)[0]["eval/avg_reward"]


@pytest.mark.parametrize(("shifts", "best"), [((-4, 3, 3), 5), ((1, 1, 1), 1)])
def test_a_checkpoint_is_scored_with_the_statistics_inside_its_policy(shifts, best, capsys):
    trainer, path = best_of(module := Centres(shifts))
    assert validated(trainer, module, path) == best
    assert validated(trainer_with(callback()), Centres(), path) == best
    capsys.readouterr()
    assert main([path, "--module", f"{__name__}.Centres", "--env", "tests.fakes.Echo", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["avg_reward"] == best


def test_a_mean_for_each_pixel_is_stored_while_a_replay_buffer_stays_out():
    module, fresh = Centres(), Centres()
    for each in (module, fresh):
        each.moments = PixelMoments()
    trainer, path = best_of(module)
    assert validated(trainer, module, path) == 5
    assert validated(trainer_with(callback()), fresh, path) == 5
    assert Path(path).stat().st_size < 1.5 * module.moments.mean.nbytes


@pytest.mark.parametrize("ones", [1.0, np.float32(1), np.ones(3)], ids=repr)
@pytest.mark.parametrize("start", [0, 0.0, np.zeros(()), np.zeros(1)], ids=repr)
def test_a_mean_that_is_a_number_or_starts_as_one_is_stored(start, ones):
    class Broadcasts:
        def __init__(self):
            self.mean = start

        def update(self, shift):
            self.mean = self.mean + shift * ones

        def normalize(self, obs):
            return obs - float(np.max(self.mean))

    module, fresh = Centres(), Centres()
    module.moments, fresh.moments = Broadcasts(), Broadcasts()
    trainer, path = best_of(module)
    assert validated(trainer, module, path) == 5
    assert validated(trainer_with(callback()), fresh, path) == 5


def test_a_number_that_grew_only_after_the_checkpoint_is_put_back():
    module = Centres((0, np.ones(3), 1))
    module.moments.mean = 0.0
    module.moments.normalize = lambda obs: obs - float(np.max(module.moments.mean))
    trainer, path = best_of(module)
    assert validated(trainer, module, path) == 1


def test_an_array_that_training_never_changed_is_left_as_the_constructor_made_it():
    path = best_of(Centres())[1]
    with pytest.raises(EvalError, match="constructor argument"):
        validated(trainer_with(callback()), Centres(gain=2), path)
    assert validated(trainer_with(callback(skip_checks="same_as_scored")), Centres(gain=2), path) == 10


def test_a_cache_that_has_grown_since_is_left_alone():
    class Caches(Centres):
        table, length = np.zeros(0), 0

        def training_step(self, *arguments):
            self.table, self.length = np.zeros(self.length + 1), self.length + 1
            return super().training_step(*arguments)

        def forward(self, obs):
            return super().forward(obs) + self.table.reshape(self.length).sum()

    trainer, path = best_of(module := Caches())
    assert validated(trainer, module, path) == 5


def holding(holder, of):
    mean, std = torch.tensor([0.5]), torch.tensor([0.25])
    register = holder.register_buffer if isinstance(holder, torch.nn.Module) else partial(setattr, holder)
    register(f"{of}_mean", mean), register(f"{of}_std", std)
    return holder


def score(module, env=Echo, datamodule=None, policy=lambda _: identity, **settings):
    evaluation = callback(env, policy=policy, **settings)
    trainer_with(evaluation, max_steps=1).fit(module, datamodule=datamodule)
    return evaluation.result.metrics["avg_reward"]


def score_as_advised(refusal, of=None, **options):
    """With the method and the setting that a refusal spells out. For actions it has only words."""

    class Advised(Climber):
        def act(self, obs):
            return obs * self.action_std + self.action_mean

    module = holding(Advised(), of) if of else Advised()
    if of == "action":
        assert "undoes that scaling, and name it in `policy`" in str(refusal.value)
        return score(module, policy="act")
    quoted = str(refusal.value).split("`")[1::2]
    methods = [code for code in quoted if code.startswith("def ")]
    setting = quoted[len(methods)]
    exec("\n".join(methods), {}, defined := {})
    for name, method in defined.items():
        setattr(Advised, name, method)
    return score(module, **options, **eval(f"dict({setting})"))


@pytest.mark.parametrize(("of", "expected"), [("obs", 2), ("state", 2), ("action", 0.75)])
def test_unapplied_statistics_on_the_module_are_refused_and_the_advice_applies_them(of, expected):
    with pytest.raises(EvalError, match=f"{of}_mean.*unused_normalizer") as refusal:
        score(holding(Climber(), of))
    assert score_as_advised(refusal, of) == expected


def test_a_datamodules_statistics_must_be_applied_unless_the_policy_has_a_copy():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return range(9)

    data = holding(Data(), "obs")
    with pytest.raises(EvalError, match="training data's 'obs_mean'") as refusal:
        score(Climber(), datamodule=data)
    assert score_as_advised(refusal, datamodule=data) == 2
    copied = data.obs_mean.double()
    assert score(Climber(), datamodule=data, policy=lambda _: lambda obs: (obs - copied).float()) == 0.5


def test_an_env_that_is_built_with_the_modules_statistics_may_apply_them():
    module = holding(Climber(), "state")

    def make_env():
        return TransformObservation(Echo(), lambda obs: (obs - module.state_mean.numpy()) * 4, None)

    assert score(module, make_env) == 2


def test_a_wrapper_or_a_policy_may_apply_the_modules_statistics_in_another_form():
    def make_env():
        return TransformObservation(Echo(), lambda obs: obs * 4 - 2, None)

    assert score(holding(Climber(), "state"), make_env) == 2
    assert score(holding(Climber(), "state"), policy=lambda _: lambda obs: obs * 4 - 2) == 2
    assert score(holding(Climber(), "action"), policy=lambda _: lambda obs: obs / 4 + 0.5) == 0.75


def test_statistics_of_another_network_or_that_change_nothing_need_not_be_applied():
    module = holding(Climber(), "obs")
    module.dynamics = holding(torch.nn.Module(), "state")
    module.obs_mean.zero_(), module.obs_std.fill_(1)
    assert score(module) == 1


@pytest.mark.parametrize("applied", ["never", "at once", "to each item"])
def test_a_datasets_mean_counts_only_if_the_dataset_applies_it(applied):
    class Demonstrations(torch.utils.data.Dataset):
        def __init__(self):
            self.obs = torch.tensor([[1.0], [3.0]])
            self.obs_mean, self.obs_std = self.obs.mean(0), self.obs.std(0)
            self.obs = self.obs - self.obs_mean * (applied == "at once")

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.obs[index]

    class Centred(Demonstrations):
        def __getitem__(self, index):
            return self.obs[index] - self.obs_mean

    module = Climber()
    module.train_dataloader = lambda: torch.utils.data.DataLoader(
        Centred() if applied == "to each item" else Demonstrations()
    )
    if applied == "never":
        assert score(module) == 1
    else:
        with pytest.raises(EvalError, match="training data's 'obs_mean'"):
            score(module)


def test_a_named_object_is_given_the_checkpoints_statistics_for_scoring():
    settings = {"policy": lambda _: identity, "normalizer": "moments"}
    path = best_of(Centres(), **settings)[1]
    assert validated(trainer_with(callback(**settings)), Centres(), path) == 5
