"""A job that is stopped and resumed loses neither statistics nor scores."""

import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import load_normalizer
from tests.checkpoints.test_checkpoints import Explores, make_pendulum
from tests.fakes import Echo, sync
from tests.processes import wait_until
from tests.training import Climber, Recorder, callback, fit, trainer_with, weight_in


def new_envs():
    envs = sync(make_pendulum)
    envs.reset(seed=0)
    return envs


def fit_and_count(module, steps, **options):
    saver = ModelCheckpoint(".", monitor="eval/avg_reward", mode="max", save_last=True, enable_version_counter=False)
    fit(module, callback(make_pendulum, policy="net", normalizer="envs"), saver, max_steps=steps, **options)
    return round(load_normalizer("last.ckpt").samples)


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
@pytest.mark.parametrize("has_one_before", [False, True])
def test_the_env_gets_its_statistics_back_wherever_it_is_built(hook, has_one_before):
    late = type("Late", (Explores,), {hook: lambda self, *_, **__: setattr(self, "envs", new_envs())})
    assert fit_and_count(Explores(), 5) == 2 * (1 + 5)
    module = late()
    module.envs = module.envs if has_one_before else None
    assert fit_and_count(module, 7, ckpt_path="last.ckpt") == 2 * (1 + 7)


def test_an_env_that_has_seen_more_keeps_its_own():
    fit_and_count(Explores(), 2)
    module = Explores()
    for env in module.envs.envs:
        env.obs_rms.count = 50
    assert fit_and_count(module, 3, ckpt_path="last.ckpt") == 2 * (50 + 1)


class SlowAtItsBest(Echo):
    def step(self, action):
        wait_until(lambda: action[0] != 9 or Path("signalled").exists())
        return super().step(action)


class Preempted(Climber):
    def on_train_batch_start(self, *_):
        if self.global_step == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            Path("signalled").touch()


def background_run(logger, env=SlowAtItsBest):
    saver = ModelCheckpoint(".", monitor="eval/avg_reward", mode="max", save_last=True, every_n_train_steps=1)
    evaluation = callback(env, num_episodes=1, every_n_steps=2, background=True)
    return trainer_with(evaluation, saver, max_steps=10, logger=logger), saver


def test_sigterm_lets_pending_evaluations_finish_and_rank(clean_exit):
    logger, scores, handler = Recorder(), {2: 1.0, 4: 9.0, 6: 2.0}, signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit):
            background_run(logger)[0].fit(Preempted(scores))
    finally:
        signal.signal(signal.SIGTERM, handler)
    trainer, saver = background_run(logger)
    trainer.fit(Climber(scores), ckpt_path="last.ckpt")
    assert logger.scores() == [(0, 0), (2, 1), (4, 9), (6, 2), (8, 0), (10, 0)]
    assert weight_in(saver.best_model_path) == 4


class AwaitsTheKill(Echo):
    def step(self, action):
        wait_until(Path("killed.ckpt").exists)
        return super().step(action)


def test_a_resume_scores_its_own_step_and_names_those_that_a_kill_lost(clean_exit):
    class Killed(Climber):
        def on_train_batch_start(self, *_):
            if self.global_step == 2:
                self.trainer.save_checkpoint("killed.ckpt")
                raise KeyError

    with pytest.raises(KeyError):
        background_run(Recorder(), AwaitsTheKill)[0].fit(Killed())
    with pytest.warns(UserWarning, match=r"steps \[0\] were pending"):
        trainer = fit(Climber(), callback(every_n_steps=2), ckpt_path="killed.ckpt", max_steps=4)
    assert trainer.logger.scores() == [(2, 2), (4, 4)]
