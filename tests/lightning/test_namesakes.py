"""A class of the user's is not taken for Lightning's because it has the same name."""

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.fakes import zeros
from tests.rollout.test_video import Filmed
from tests.training import Climber, Climbs, Recorder, callback, diagonal, fit, trainer_with, weight_in


@pytest.mark.parametrize("name", ["EarlyStopping", "ModelCheckpoint", "Checkpoint", "WeightAveraging", "Trainer"])
def test_a_callback_with_the_name_of_one_of_lightnings_is_left_alone(name):
    def on_train_batch_end(self, trainer, module, *_):
        assert vars(self).keys() == {"log", "log_dict"}  # Lightning sets those.
        module.actor.weight.data += 10

    own = type(name, (L.Callback,), {"monitor": "eval/avg_reward", "on_train_batch_end": on_train_batch_end})
    trainer = fit(Climber(), callback(every_n_steps=1), own(), max_steps=2)
    assert trainer.logger.scores() == [(0, 0), (1, 11), (2, 22)]  # We still come after it.


@pytest.mark.parametrize("name", ["WandbLogger", "TensorBoardLogger"])
def test_a_logger_with_the_name_of_one_of_lightnings_gets_plain_numbers(name):
    logger = type(name, (Recorder,), {})()
    fit(Climber(), callback(Filmed, policy=lambda _: zeros, num_videos=1), max_steps=1, logger=logger)
    assert logger.column("eval/step") == [0, 1]
    assert {type(value) for _, row in logger.rows for value in row.values()} <= {int, float}


def test_a_strategy_with_the_name_of_a_sharded_one_is_not_refused():
    strategy = type("FSDPStrategy", (SingleDeviceStrategy,), {})()
    assert fit(Climber(), callback(), max_steps=1, strategy=strategy).logger.scores() == diagonal(0, 1)


def test_a_mixin_with_the_name_of_lightnings_hooks_runs_before_the_evaluation():
    class ModelHooks:
        def on_train_batch_end(self, *_):
            self.actor.weight.data += 10

    module = type("Hooked", (ModelHooks, Climber), {})()
    assert fit(module, callback(every_n_steps=1), max_steps=2).logger.scores() == [(0, 0), (1, 11), (2, 22)]


def test_an_error_with_the_name_of_lightnings_signal_does_not_refresh_the_last_checkpoint(clean_exit):
    class SIGTERMException(Exception):
        pass

    class Fails(Climber):
        def on_train_batch_start(self, *_):
            self.actor.weight.data.fill_(torch.nan)
            raise SIGTERMException

    saver = L.pytorch.callbacks.ModelCheckpoint(monitor="eval/avg_reward", mode="max", save_last=True)
    with pytest.raises(SIGTERMException):
        trainer_with(callback(background=True), saver, max_steps=1).fit(Fails())
    assert saver.last_model_path == ""


@pytest.mark.parametrize("namespace", [L.pytorch, pl], ids=["lightning", "pytorch_lightning"])
def test_subclasses_of_lightnings_monitors_act_on_each_score(namespace):
    saver = type("Keeps", (namespace.callbacks.ModelCheckpoint,), {})(monitor="eval/avg_reward", mode="max")
    stopper = type("Stops", (namespace.callbacks.EarlyStopping,), {})("eval/avg_reward", mode="max", patience=2)
    module = type("Agent", (Climbs, namespace.LightningModule), {})({2: 5.0})
    trainer = fit(module, callback(every_n_steps=2), saver, stopper, cls=namespace.Trainer, logger=False, max_steps=99)
    assert (weight_in(saver.best_model_path), trainer.global_step) == (2, 6)
