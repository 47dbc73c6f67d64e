"""`start_after`, `during_validation`, `trainer.validate`, `trainer.test` and `on_rl_eval_end`."""

from argparse import Namespace
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from omegaconf import OmegaConf

from rl_eval_callback import EvalError, RLEvalCallback, evaluate
from tests.fakes import SEED, Corridor, Echo, zeros
from tests.training import Climber, Validated, callback, diagonal, fit, trainer_with, weight_in


@pytest.mark.parametrize("background", [False, True])
def test_nothing_is_played_before_start_after(background):
    trainer = fit(Climber(), callback(every_n_steps=2, start_after=4, background=background), max_steps=7)
    assert trainer.logger.scores() == diagonal(4, 6, 7)


def test_start_after_counts_epochs_where_the_schedule_does():
    trainer = fit(Climber(batches=2), callback(every_n_epochs=1, start_after=2), max_epochs=3)
    assert trainer.logger.scores() == diagonal(4, 6)


def test_the_set_up_is_still_checked_before_training_and_on_a_few_steps():
    module, steps = Climber(), []
    with pytest.raises(EvalError, match="action space"):
        fit(module, callback("CartPole-v1", start_after=5), max_steps=9)
    assert module.env_steps == 0

    class Long(Echo):
        def step(self, action):
            steps.append(1)
            return super().step(action)

    with pytest.warns(UserWarning, match="ended before `start_after=50`"):
        trainer = fit(module, callback(partial(Long, length=1000), start_after=50), max_steps=3)
    assert trainer.logger.scores() == []
    assert 0 < len(steps) < 30


class Swaps(L.Callback):
    """Puts ten times the weight in for validation."""

    def __init__(self, start, end):
        setattr(self, start, lambda trainer, module: module.actor.weight.data.mul_(10))
        setattr(self, end, lambda trainer, module: module.actor.weight.data.div_(10))


class Pruner(L.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.seen.append(trainer.callback_metrics["eval/avg_reward"].item())


@pytest.mark.parametrize("hooks", ["on_validation_{}", "on_validation_epoch_{}"])
def test_during_validation_scores_and_ranks_the_weights_that_were_swapped_in(hooks):
    pruner, saver = Pruner(), ModelCheckpoint(".", "best", monitor="eval/avg_reward", mode="max", save_last=True)
    swaps = Swaps(hooks.format("start"), hooks.format("end"))
    trainer = fit(Validated(batches=2), callback(during_validation=True), swaps, pruner, saver, max_steps=5)
    assert trainer.logger.scores() == [(2, 20), (4, 40)]
    assert (pruner.seen, weight_in("best.ckpt"), weight_in("last.ckpt")) == ([20, 40], 40, 5)


def test_during_validation_ranks_the_swapped_weights_in_the_background_and_after_a_start():
    saver = ModelCheckpoint(".", "best", monitor="eval/avg_reward", mode="max")
    evaluation = callback(during_validation=True, background=True, start_after=3)
    swaps = Swaps("on_validation_start", "on_validation_end")
    trainer = fit(Validated(batches=2), evaluation, swaps, saver, max_steps=7)
    assert (trainer.logger.scores(), weight_in("best.ckpt")) == ([(4, 40), (6, 60)], 60)


def test_a_start_after_the_last_validation_is_mentioned():
    with pytest.warns(UserWarning, match="No validation ran from `start_after=5` on"):
        trainer = fit(Validated(batches=2), callback(during_validation=True, start_after=5), max_steps=5)
    assert trainer.logger.scores() == []


def test_early_stopping_counts_validations():
    stop = EarlyStopping("eval/avg_reward", mode="max", patience=2)
    trainer = fit(Validated({1: 5.0}, batches=1), callback(during_validation=True), stop, max_epochs=9)
    assert trainer.logger.scores() == [(1, 5), (2, 0), (3, 0)]


def test_during_validation_needs_a_validation_loop_and_no_other_schedule():
    with pytest.raises(EvalError, match="needs a validation loop"):
        fit(Climber(), callback(during_validation=True), max_steps=1)
    with pytest.raises(EvalError, match="`during_validation` and `every_n_steps` are both set"):
        callback(during_validation=True, every_n_steps=3)


class StartsLate(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return step_idx is not None and step_idx >= 4


@pytest.mark.parametrize("schedule", [{"every_n_steps": 2}, {"during_validation": True}])
def test_the_live_weights_are_scored_until_there_is_an_average(schedule):
    saver = ModelCheckpoint(".", "{step}", monitor="eval/avg_reward", mode="max", save_top_k=-1)
    trainer = fit(Validated(batches=2), callback(**schedule), StartsLate(), saver, max_steps=6)
    assert trainer.logger.scores()[-3:] == [(2, 2), (4, 4), (6, 5.5)]
    assert [weight_in(f"step={step}.ckpt") for step in (2, 4, 6)] == [2, 4, 5.5]


def test_a_run_that_ends_before_the_average_starts_ends_on_its_live_weights():
    assert fit(Climber(), callback(every_n_steps=2), StartsLate(), max_steps=3).logger.scores() == diagonal(0, 2, 3)


def test_scores_follow_the_modules_own_step_axis():
    class OwnAxis(Climber):
        def training_step(self, batch, batch_idx):
            self.log("step", 100.0 * (batch_idx + 1))
            return super().training_step(batch, batch_idx)

    rows = fit(OwnAxis(), callback(every_n_steps=2), max_steps=4).logger.rows
    assert [step for step, row in rows if "eval/avg_reward" in row] == [0, 200, 400]


@pytest.mark.parametrize("make", [OmegaConf.create, dict, lambda values: Namespace(**values)])
def test_settings_are_read_from_a_single_cfg_hparam(make):
    cfg = make({"lr": 1, "eval": {"every_n_steps": "2", "tasks": {"a": {"env_kwargs": {"value": 3.0}}}}})
    assert fit(Climber(cfg=cfg), callback(), max_steps=3).logger.scores() == [(0, 0), (2, 6), (3, 9)]


class Tested(Validated):
    __test__ = False

    def test_step(self, batch, batch_idx):
        pass

    def test_dataloader(self):
        return [0]


class Seeds(Echo):
    def reset(self, *, seed=None, options=None):
        self.value = float((seed or 0) // SEED)
        return super().reset(seed=seed)


def test_validate_and_test_score_the_best_checkpoint_on_the_usual_and_on_other_seeds():
    evaluation, saver = callback(Seeds, every_n_steps=1), ModelCheckpoint(".", monitor="eval/avg_reward", mode="max")
    trainer = fit(module := Tested({2: 7.0, 3: 1.0}, batches=9), evaluation, saver, max_steps=3)
    (last,) = trainer.validate(module, verbose=False)
    assert (last["eval/avg_reward"], last["val_loss"], evaluation.result.step) == (1, -3, 3)
    (best,) = trainer.test(module, ckpt_path="best", verbose=False)
    assert best["eval_test/avg_reward"] == evaluation.result.metrics["avg_reward"] == 7 * 11
    assert [each.seed for each in evaluation.result.episodes] == [11 * SEED, 11 * SEED + 1]
    assert (evaluation.result.prefix, trainer.logger.scores("eval_test")) == ("eval_test", [(2, 77)])
    assert saver.best_model_score == 7


class Normalized(Tested):
    def __init__(self):
        super().__init__(batches=9)
        self.envs = gym.wrappers.NormalizeObservation(Echo())
        self.envs.obs_rms.var = np.ones(1)

    def training_step(self, batch, batch_idx):
        self.envs.obs_rms.mean, self.envs.obs_rms.count = np.array([[-4.0, 0.0, 0.5][batch_idx]]), 100.0
        return super().training_step(batch, batch_idx)


def test_validate_and_test_use_the_checkpoints_statistics():
    make = partial(callback, normalizer="envs", every_n_steps=1)
    saver = ModelCheckpoint(".", "best", monitor="eval/avg_reward", mode="max")
    trainer = fit(module := Normalized(), make(), saver, max_steps=3)
    for path in ("best", None):  # The second time, the best weights are still loaded.
        assert trainer.validate(module, ckpt_path=path, verbose=False)[0]["eval/avg_reward"] == pytest.approx(5)
    (scores,) = trainer_with(make()).test(Normalized(), ckpt_path="best.ckpt", verbose=False)
    assert scores["eval_test/avg_reward"] == pytest.approx(5)
    with pytest.warns(UserWarning, match="blank statistics.*`ckpt_path`"):
        trainer_with(make()).validate(Normalized(), verbose=False)


def test_testing_scores_the_average_that_the_best_checkpoint_holds():
    saver = ModelCheckpoint(".", monitor="eval/avg_reward", mode="max")
    trainer = fit(module := Tested(batches=9), callback(every_n_steps=3), WeightAveraging(), saver, max_steps=3)
    assert trainer.test(module, ckpt_path="best", verbose=False)[0]["eval_test/avg_reward"] == 2
    assert trainer.validate(module, ckpt_path="best", verbose=False)[0]["eval/avg_reward"] == 2


class Walks(Echo):
    def __init__(self, starts):
        super().__init__()
        self.starts, self.resets = starts, 0

    def reset(self, *, seed=None, options=None):
        self.value, self.resets = float(self.resets % self.starts), self.resets + 1
        return super().reset()


def held_out_returns(env, **settings):
    evaluation, module = callback(env, num_episodes=3, **settings), Tested()
    module.actor.weight.data.fill_(1)
    trainer_with(evaluation).test(module, verbose=False)
    return evaluation.result.returns.tolist()


@pytest.mark.parametrize("num_envs", [1, 3])
def test_held_out_episodes_carry_on_an_envs_own_sequence(num_envs, recwarn):
    assert held_out_returns(partial(Walks, 99), num_envs=num_envs) == [3, 4, 5]
    assert not [each for each in recwarn if "held-out" in str(each.message)]


def test_starts_that_are_the_fits_own_are_pointed_out():
    with pytest.warns(UserWarning, match="3 of the 3 held-out starts"):
        assert held_out_returns(partial(Walks, 3)) == [0, 1, 2]
    with pytest.warns(UserWarning, match="held-out seeds give the same starts"):
        held_out_returns(Echo)


@pytest.mark.parametrize("background", [False, True])
def test_the_hook_hears_each_score_once(background):
    heard = []

    class Listens(L.Callback):
        def on_rl_eval_end(self, trainer, pl_module, result):
            heard.append((result.prefix, result.step, result.metrics["avg_reward"]))

    class Module(Tested):
        def on_rl_eval_end(self, result):
            heard.append(result.step)

    evaluation = callback(policy="actor", every_n_steps=2, background=background)
    trainer = fit(module := Module(batches=9), Listens(), evaluation, max_steps=3)
    trainer.test(module, verbose=False)
    assert heard == [("eval", 0, 0), 0, ("eval", 2, 2), 2, ("eval", 3, 3), 3, ("eval_test", 3, 3), 3]


def test_an_exception_from_the_hook_ends_the_fit_as_it_is():
    class Pruned(Exception):
        pass

    class Prunes(L.Callback):
        def on_rl_eval_end(self, trainer, pl_module, result):
            if result.step == 2:
                raise Pruned

    with pytest.raises(Pruned):
        fit(Climber(), Prunes(), callback(every_n_steps=2), max_steps=9)


def test_the_best_success_rate_is_stored_beside_the_best_return():
    class Wins(Echo):
        def step(self, action):
            return *super().step(action)[:4], {"success": action[0] == 2}

    fit(Climber(), callback(Wins, every_n_steps=1), max_steps=3).save_checkpoint("end.ckpt")
    state = torch.load("end.ckpt", weights_only=True)["callbacks"][RLEvalCallback().state_key]
    assert (state["best"]["step"], state["best_success"]["step"]) == (3, 2)


def test_a_result_without_a_trainer_has_no_step():
    result = evaluate(zeros, Corridor, num_episodes=1)
    assert (result.step, result.prefix) == (None, None)
