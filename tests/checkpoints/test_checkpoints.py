"""Checkpoints are complete, load as data, and resume without a gap or a repeat."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from rl_eval_callback import EvalError, RLEvalCallback, evaluate, load_normalizer, restore_normalizer
from tests.fakes import Echo, mlp, sync
from tests.stored_normalizers import DATA
from tests.training import Climber, callback, diagonal, fit, weight_in

BEST = {"monitor": "eval/avg_reward", "mode": "max"}
FORMAT_1 = DATA / "format-1.ckpt"


def make_pendulum():
    return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=20))


class Statistics:
    """Not a module, so Lightning knows nothing of it."""

    def __init__(self):
        self.mean, self.scale, self.count = np.zeros(3), torch.ones(3), 0

    def normalize(self, obs):
        return (obs - torch.as_tensor(self.mean)) / self.scale


class Explores(Climber):
    """Its statistics, in the env and outside, move with each batch."""

    def __init__(self, **hparams):
        super().__init__(**hparams)
        self.envs, self.net, self.statistics = sync(make_pendulum), mlp(3, 1, width=4), Statistics()
        self.envs.reset(seed=0)

    def training_step(self, batch, batch_idx):
        self.envs.step(np.ones((2, 1), np.float32))
        self.statistics.mean += 0.1
        self.statistics.scale *= 1.1
        self.statistics.count += 1
        return super().training_step(batch, batch_idx)


def saved_by(module, *callbacks, **options):
    saver = ModelCheckpoint(save_top_k=-1, **BEST, **options)
    fit(module, *callbacks, saver, max_steps=6)
    return {path: score.item() for path, score in saver.best_k_models.items()}


@pytest.mark.parametrize(
    ("settings", "options"), [({}, {}), ({}, {"save_weights_only": True}), ({"background": True}, {})]
)
def test_each_checkpoint_carries_its_own_statistics_and_reproduces_its_score(settings, options):
    evaluation = callback(make_pendulum, policy="net", normalizer="envs", every_n_steps=3, **settings)
    saved = saved_by(Explores(), evaluation, **options)
    assert len(set(saved.values())) == 3
    for path, score in saved.items():
        module = Explores.load_from_checkpoint(path, weights_only=True)
        assert (
            evaluate(module.net, make_pendulum, normalizer=load_normalizer(path), num_episodes=2).metrics["avg_reward"]
            == score
        )


def test_a_normalizer_of_the_users_own_class_is_stored():
    module = Explores()
    module.envs = sync(lambda: gym.make("Pendulum-v1"))
    module.envs.reset(seed=0)
    saved = saved_by(module, callback("Pendulum-v1", policy="net", normalizer="statistics", every_n_steps=3))
    for count, (path, score) in zip((0, 3, 6), saved.items(), strict=True):
        restore_normalizer(path, statistics := Statistics())
        assert statistics.count == count
        assert evaluate(module.net, "Pendulum-v1", normalizer=statistics, num_episodes=2).metrics["avg_reward"] == score
    with pytest.raises(EvalError, match="restore_normalizer"):
        load_normalizer(path)


def test_a_training_envs_statistics_can_be_resumed_and_their_loss_is_pointed_out():
    class Restores(Explores):
        def on_load_checkpoint(self, checkpoint):
            restore_normalizer(checkpoint, self.envs)

    def evaluation():
        return callback(make_pendulum, policy="net", normalizer="envs", every_n_steps=3)

    *_, path = saved_by(Explores(), evaluation())
    module = Restores()
    fit(module, evaluation(), ckpt_path=path, max_steps=7)
    assert sum(env.obs_rms.count for env in module.envs.envs) == pytest.approx(2 * (1 + 7), abs=0.01)
    fit(module := Explores(), evaluation(), ckpt_path=path, max_steps=7)
    assert sum(env.obs_rms.count for env in module.envs.envs) == pytest.approx(2 * (1 + 7), abs=0.01)


def test_statistics_in_subprocesses_outlive_the_module_closing_its_envs():
    class Closes(Explores):
        def on_train_end(self):
            self.envs.close()

    module = Closes()
    module.envs = gym.vector.AsyncVectorEnv([make_pendulum] * 2)
    module.envs.reset(seed=0)
    trainer = fit(module, callback(make_pendulum, policy="net", normalizer="envs"), max_steps=3)
    trainer.save_checkpoint("after.ckpt")
    assert trainer.logger.column("eval/failed") == [0, 0]
    assert load_normalizer("after.ckpt").moments[""].samples == pytest.approx(8, abs=0.01)


def test_the_stored_checkpoint_of_format_1_opens_whole():
    (state,) = (value for key, value in torch.load(FORMAT_1, weights_only=True)["callbacks"].items() if "RLEval" in key)
    assert (state["settings"]["env"], state["settings"]["policy"]) == ("tests.test_checkpoints:make_pendulum", "net")
    normalizer, module = load_normalizer(FORMAT_1), Explores.load_from_checkpoint(FORMAT_1)
    score = evaluate(module.net, make_pendulum, normalizer=normalizer, num_episodes=2).metrics["avg_reward"]
    assert score == pytest.approx(state["last"]["metrics"]["avg_reward"], rel=1e-4)  # It was made on another CPU.
    evaluation = callback(make_pendulum, policy="net", normalizer="envs", every_n_steps=3)
    restore_normalizer(FORMAT_1, module.envs)
    assert fit(module, evaluation, ckpt_path=FORMAT_1, max_steps=9).logger.column("eval/step") == [9]
    assert evaluation.state_dict()["best"]["metrics"]["avg_reward"] >= state["best"]["metrics"]["avg_reward"]


def test_a_newer_format_is_refused():
    checkpoint = torch.load(FORMAT_1, weights_only=True)
    checkpoint["callbacks"][RLEvalCallback().state_key]["format"] = 99
    with pytest.raises(EvalError, match="Upgrade"):
        load_normalizer(checkpoint)


class Hooked(Climber):
    def on_train_batch_end(self, *_): ...

    def on_train_epoch_end(self): ...


@pytest.mark.parametrize("cls", [Climber, Hooked])
@pytest.mark.parametrize("batches", [None, 4, 5])
@pytest.mark.parametrize("step", [3, 4, 5])
def test_a_resume_neither_repeats_nor_skips_an_evaluation(cls, batches, step):
    periodic = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(cls(batches=batches), callback(every_n_steps=4), periodic, max_steps=6)
    trainer = fit(cls(batches=batches), callback(every_n_steps=4), ckpt_path=f"step={step}.ckpt", max_steps=9)
    assert trainer.logger.scores() == diagonal(*(each for each in (4, 8, 9) if each > step))


@pytest.mark.parametrize("background", [False, True])
def test_a_ranked_checkpoint_resumes_with_the_monitors_and_the_best_so_far(background):
    def callbacks():
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, **BEST)
        return callback(every_n_steps=2), saver, EarlyStopping(patience=3, **BEST)

    scores = {2: 5.0}
    fit(Climber(scores), callback(every_n_steps=2, background=background), *callbacks()[1:], max_steps=6)
    evaluation, saver, stopper = callbacks()
    trainer = fit(Climber(scores), evaluation, saver, stopper, ckpt_path="step=4.ckpt", max_steps=99)
    assert trainer.logger.column("eval/step") == [6, 8]
    assert (weight_in(saver.best_model_path), evaluation.state_dict()["best"]["step"]) == (2, 2)
    assert fit(Climber(), callback(every_n_steps=2), ckpt_path="step=0.ckpt", max_steps=2).logger.scores() == [(2, 2)]


def test_a_resume_by_epochs_neither_repeats_nor_skips_an_evaluation():
    savers = [
        ModelCheckpoint(".", "end-{step}", save_top_k=-1),
        ModelCheckpoint(".", "batch-{step}", every_n_train_steps=1, save_top_k=-1),
    ]
    fit(Climber(batches=2), callback(every_n_epochs=2), *savers, max_epochs=3)
    for path, expected in [("end-step=4.ckpt", (8,)), ("batch-step=4.ckpt", (4, 8)), ("batch-step=5.ckpt", (8,))]:
        trainer = fit(Climber(batches=2), callback(every_n_epochs=2), ckpt_path=path, max_epochs=4)
        assert trainer.logger.scores() == diagonal(*expected)


def test_a_counter_that_restarts_on_resume_does_not_silence_the_schedule():
    def evaluation():
        return callback(step_counter="env_steps", every_n_steps=6)

    fit(Climber(), evaluation(), max_steps=20).save_checkpoint("last.ckpt")
    assert fit(Climber(), evaluation(), ckpt_path="last.ckpt", max_steps=24).logger.scores() == [(6, 22), (12, 24)]


def test_an_evaluation_that_was_interrupted_is_made_up_on_resume(restored_signals):
    class Interrupts(Echo):
        def step(self, action):
            if action[0] == 4:
                raise KeyboardInterrupt
            return super().step(action)

    saver = ModelCheckpoint(".", "{step}", save_on_exception=True)
    with pytest.raises(SystemExit):
        fit(Climber(), callback(Interrupts, every_n_steps=4), saver, max_steps=9)
    assert fit(Climber(), callback(every_n_steps=4), ckpt_path="step=4.ckpt", max_steps=8).logger.scores() == diagonal(
        4, 8
    )
