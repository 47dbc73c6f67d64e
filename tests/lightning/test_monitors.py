"""Stock monitors act once on each score, and a ranked checkpoint holds the weights that earned it."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tests.training import Climber, Validated, callback, fit, weight_in

BEST = {"monitor": "eval/avg_reward", "mode": "max"}


@pytest.mark.parametrize(
    "module", [Climber({7: 9.0}, 10), Climber({7: 9.0}), Validated({7: 9.0}, 10), Climber({7: 9.0}, 1)]
)
@pytest.mark.parametrize("trigger", [{}, {"every_n_train_steps": 1}, {"every_n_epochs": 5}])
def test_the_best_checkpoint_holds_the_step_that_was_scored(module, trigger):
    module.actor.weight.data.zero_()
    saver = ModelCheckpoint(**BEST, **trigger)
    fit(module, callback(every_n_steps=7), saver, max_steps=20, max_epochs=-1)
    assert (weight_in(saver.best_model_path), saver.best_model_score) == (7, 9)


@pytest.mark.parametrize("best", [0, 10])
def test_the_first_and_the_final_evaluation_can_be_the_best(best):
    saver = ModelCheckpoint(**BEST)
    fit(Climber({best: 1.0}), callback(every_n_steps=4), saver, max_steps=10)
    assert weight_in(saver.best_model_path) == best


@pytest.mark.parametrize("background", [False, True])
def test_top_k_files_are_named_for_their_own_step_and_score(background, tmp_path):
    saver = ModelCheckpoint(
        "saved", "{step}-{eval/avg_reward:.0f}", save_top_k=3, auto_insert_metric_name=False, **BEST
    )
    scores = {0: 1.0, 2: 7.0, 4: 2.0, 6: 8.0, 8: 3.0, 9: 5.0}
    fit(Climber(scores, 5), callback(every_n_steps=2, background=background), saver, max_steps=9)
    assert {path.name: weight_in(path) for path in (tmp_path / "saved").glob("*.ckpt")} == {
        "2-7.ckpt": 2,
        "6-8.ckpt": 6,
        "9-5.ckpt": 9,
    }


def test_save_last_stays_fresh():
    class Watches(Climber):
        def on_train_epoch_start(self):
            seen.append(weight_in(saver.last_model_path))

    seen, saver = [], ModelCheckpoint(save_last=True, **BEST)
    fit(Watches({0: 1.0}, 3), callback(every_n_steps=5), saver, max_steps=11)
    assert [*seen, weight_in(saver.last_model_path), weight_in(saver.best_model_path)] == [0, 3, 6, 9, 11, 0]


@pytest.mark.parametrize("module", [Climber({0: 1.0}, 2), Validated({0: 1.0}, 2)])
def test_patience_counts_evaluations_not_epochs(module):
    assert fit(module, callback(every_n_epochs=5), EarlyStopping(patience=3, **BEST), max_epochs=99).global_step == 30


def test_early_stopping_stops_an_endless_epoch_before_the_next_step():
    trainer = fit(Climber({3: 1.0}), callback(every_n_steps=3), EarlyStopping(patience=2, **BEST), max_steps=99)
    assert (trainer.global_step, trainer.logger.column("eval/step")) == (9, [0, 3, 6, 9])


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_a_plateau_scheduler_steps_once_on_each_score(interval):
    class Scheduled(Climber):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "eval/avg_reward", "interval": interval}]

    trainer = fit(Scheduled({0: 1.0}, 1), callback(every_n_steps=5), max_epochs=15)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**3


def test_monitors_of_other_metrics_are_left_alone():
    saver, stopper = (
        ModelCheckpoint(monitor="val_loss", save_top_k=-1),
        EarlyStopping("val_loss", mode="max", patience=2),
    )
    fit(Validated(batches=3), callback(every_n_steps=2), saver, stopper, max_epochs=9)
    assert [weight_in(path) for path in saver.best_k_models] == [3, 6, 9]


def test_the_monitors_are_handed_back_after_the_fit():
    saver = ModelCheckpoint(**BEST)
    fit(Climber(), callback(), saver, max_steps=1)
    assert "_save_topk_checkpoint" not in vars(saver)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "eval/avg_reward"}, "mode='max'"),
        ({"monitor": "eval/avg_rewards", "mode": "max"}, "Did you mean 'eval/avg_reward'"),
        ({"monitor": "eval/mean_reward", "mode": "max"}, "called 'eval/avg_reward'"),
        ({"monitor": "eval/success_rate", "mode": "max"}, "has not reported it"),
    ],
)
def test_a_monitor_that_looks_mistaken_is_pointed_out(options, message):
    with pytest.warns(UserWarning, match=message):
        fit(Climber(), callback(), ModelCheckpoint(**options), max_steps=1)


def test_a_score_is_ranked_to_the_bit():
    saver = ModelCheckpoint(**BEST)
    trainer = fit(Climber({1: 0.1}), callback(env_kwargs={"length": 7}), saver, max_steps=1)
    assert saver.best_model_score.item() == trainer.logger.column("eval/avg_reward")[-1] == 7 * torch.tensor(0.1).item()
