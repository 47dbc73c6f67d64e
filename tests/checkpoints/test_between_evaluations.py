"""A checkpoint that is saved between evaluations has no sample. Still nothing is lost in silence."""

import sys
import warnings
from importlib import import_module

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoints.doors import ECHO, Tested, through
from tests.checkpoints.test_same_as_scored import Huge, sample_in
from tests.commands import command
from tests.training import callback, fit

PATH = "step=2.ckpt"


def train(module, **settings):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(module, callback(ECHO, **settings), saver, max_steps=3)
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


class Optional(Tested):
    def forward(self, obs):
        return obs * getattr(self, "scale", 1.0)


def test_a_value_that_only_trainings_module_had_is_named():
    module = Optional()
    module.scale = 9.0
    train(module)
    with pytest.warns(UserWarning, match=r"`module\.scale`, which had another value in training"):
        through("test", Optional, PATH)


class Annealed(Tested):
    temperature, lessons = 1.0, 0

    def learn(self):
        Annealed.temperature += 1
        Annealed.lessons += 1

    def forward(self, obs):
        return obs * self.temperature


@pytest.fixture
def annealed(monkeypatch):
    monkeypatch.setattr(Annealed, "temperature", 1.0)
    return Annealed


@pytest.mark.parametrize("door", ["validate", "test", "restore_policy"])
def test_a_class_attribute_that_training_changed_is_named_and_not_written(annealed, door):
    train(annealed())
    annealed.temperature = 1.0
    with pytest.warns(UserWarning, match=r"reads `module\.temperature`, which had another value in training"):
        through(door, annealed, PATH)
    assert annealed.temperature == 1


def test_the_command_names_that_class_attribute_too(annealed):
    train(annealed())
    annealed.temperature = 1.0
    assert "`module.temperature`" in command(PATH, "--module", f"{__name__}.Annealed", "--trust", ECHO).err


class Normalized(Tested):
    temperature = 1.0

    def forward(self, obs):
        return obs

    def normalize(self, obs):
        return obs * self.temperature


def test_a_class_attribute_that_the_normalizer_reads_is_named(monkeypatch):
    train(Normalized(), normalizer="normalize")
    monkeypatch.setattr(Normalized, "temperature", 2.0)
    with pytest.warns(UserWarning, match=r"reads `normalizer\.temperature`, which had another value in training"):
        through("test", Normalized, PATH, normalizer="normalize")


@pytest.mark.filterwarnings("error:.*another value in training")
def test_a_class_attribute_that_was_set_again_or_is_not_read_is_not_named(annealed):
    train(annealed())
    annealed.temperature = 3.0
    assert through("test", annealed, PATH) == 3


class Overriding(Annealed):
    def learn(self):
        self.temperature += 1


@pytest.mark.filterwarnings("error:.*another value in training")
def test_an_attribute_that_training_put_over_the_classs_default_is_restored():
    train(Overriding())
    assert (through("test", Overriding, PATH), Overriding.temperature) == (3, 1)


LIBRARY = """
GAIN, CALLS, SIZES = 1.0, 0, {}

def amplified(obs):
    return obs * GAIN * size_of(obs) / size_of(obs)

def size_of(obs):
    global CALLS
    CALLS += 1
    return SIZES.setdefault(len(obs), len(obs))
"""
library = None


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "amplifier.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(globals(), "library", import_module("amplifier"))
    yield library
    del sys.modules["amplifier"]


class Amplified(Tested):
    def learn(self):
        library.GAIN += 1
        self(np.zeros(7))

    def forward(self, obs):
        return library.amplified(obs)


def test_a_librarys_global_that_training_changed_is_named_but_not_its_caches(installed):
    train(Amplified())
    installed.GAIN, installed.CALLS, installed.SIZES = 1.0, 0, {}
    with pytest.warns(UserWarning, match="reads `GAIN`, which had another value in training"):
        through("test", Amplified, PATH)
    assert installed.GAIN == 1


class Configured(Tested):
    def __init__(self, **config):
        super().__init__()
        self.config = {"scale": 1.0, "sign": "plus", "easy": 1.0, "run": "", "logging": {"folder": ""}} | config
        self.level = "easy"

    def forward(self, obs):
        return obs * self.config["scale"] * self.config[self.level] * (self.config["sign"] == "plus")


@pytest.mark.filterwarnings("error:.*another value in training")
def test_a_text_of_a_config_that_the_policy_does_not_name_may_differ():
    train(Configured(run="monday", logging={"folder": "runs/monday"}))
    assert through("test", Configured, PATH) == 1


@pytest.mark.parametrize("config", [{"scale": 2.0}, {"sign": "minus"}, {"easy": 2.0}])
def test_any_other_entry_of_that_config_may_not(config):
    train(Configured(**config))
    with pytest.warns(UserWarning, match=r"`module\.config`, which had another value in training"):
        through("test", Configured, PATH)


class ByLevel(Tested):
    def __init__(self, sign="plus"):
        super().__init__()
        self.signs, self.level = {"easy": sign}, "easy"

    def forward(self, obs):
        return obs * (self.signs[self.level] == "plus")


def test_nor_may_a_text_in_a_table_that_is_only_read_by_computed_keys():
    train(ByLevel("minus"))
    with pytest.warns(UserWarning, match=r"`module\.signs`, which had another value in training"):
        through("test", ByLevel, PATH)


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
