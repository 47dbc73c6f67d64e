"""A checkpoint that is saved between evaluations has no sample. Still nothing is lost in silence."""

import warnings

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoints.doors import ECHO, Tested, through
from tests.checkpoints.test_same_as_scored import Huge, sample_in
from tests.commands import command
from tests.training import callback, fit

PATH = "step=2.ckpt"


def train(module):
    fit(module, callback(ECHO), ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1), max_steps=3)
    assert sample_in(PATH) is None


class Scaled(Tested):
    def __init__(self):
        super().__init__()
        self.scale, self.unread = 1.0, 1.0

    def forward(self, obs):
        return obs * self.scale


def scaled(**attributes):
    module = Scaled()
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize("door", ["validate", "test", "restore_policy"])
def test_a_value_that_was_set_before_the_fit_is_named(door):
    train(scaled(scale=9.0))
    with pytest.warns(UserWarning, match=r"`module\.scale`, which had another value in training"):
        through(door, Scaled, PATH)


def test_the_command_names_that_value_too():
    train(scaled(scale=9.0))
    assert "`module.scale`" in command(PATH, "--module", f"{__name__}.Scaled", "--trust", ECHO).err


@pytest.mark.filterwarnings("error:.*another value in training")
def test_a_value_that_the_policy_does_not_read_may_differ():
    train(scaled(unread=9.0))
    assert through("restore_policy", Scaled, PATH) == 1


class Staged(Tested):
    def __init__(self):
        super().__init__()
        self.buffer, self.stage = np.zeros(9_000_000), 0

    def learn(self):
        self.stage += 1
        self.buffer[self.stage] = 1

    def forward(self, obs):
        return obs * self.stage


class SavesItsStage(Staged):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["stage"] = self.stage

    def on_load_checkpoint(self, checkpoint):
        self.stage = checkpoint["stage"]


def test_a_resume_names_a_count_that_it_leaves_out():
    train(Staged())
    with pytest.warns(UserWarning, match=r"`module\.stage` was not restored"):
        fit(Staged(), callback(ECHO), ckpt_path=PATH, max_steps=3)


def test_a_count_that_the_module_restores_is_not_named():
    train(SavesItsStage())
    assert through("resume", SavesItsStage, PATH) == 2


def test_data_over_the_limit_is_named_once_while_training_can_still_save_it():
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        train(Huge())
    assert sum("`module.table`, which does not fit" in str(each.message) for each in told) == 1
