"""What the callback logs, refuses and survives."""

import csv
import logging
from argparse import Namespace
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import pytest
import pytorch_lightning as pl
import torch
from gymnasium import wrappers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from rl_eval_callback import EvalError, RLEvalCallback
from tests.fakes import Echo, mlp, sync
from tests.training import Climber, Climbs, Recorder, callback, diagonal, fit, trainer_with, weight_in


def test_every_point_reaches_every_logger_once_whatever_log_every_n_steps_is():
    loggers = [Recorder(), CSVLogger("csv"), TensorBoardLogger("board")]
    fit(Climber(batches=25), callback(every_n_steps=10), max_steps=60, logger=loggers, log_every_n_steps=50)
    expected = list(range(0, 61, 10))
    with open(loggers[1].experiment.metrics_file_path) as file:
        assert [float(row["eval/avg_reward"]) for row in csv.DictReader(file) if row["eval/step"]] == expected
    board = EventAccumulator(loggers[2].log_dir, {"histograms": 0}).Reload()
    assert [event.value for event in board.Scalars("eval/avg_reward")] == expected
    assert [event.histogram_value.sum for event in board.Histograms("eval/returns")] == [2 * each for each in expected]
    assert loggers[0].scores() == diagonal(*expected)


@pytest.mark.parametrize("schedule", [{"every_n_steps": 2}, {"every_n_epochs": 1}])
def test_a_score_is_logged_at_the_step_of_the_training_row_with_the_same_weights(schedule):
    logger = fit(
        Climber(batches=6), callback(**schedule), max_steps=7, accumulate_grad_batches=2, log_every_n_steps=1
    ).logger
    training = {row["train/weight"]: step for step, row in logger.rows if "train/weight" in row}
    evaluation = {row["eval/avg_reward"]: step for step, row in logger.rows if "eval/step" in row}
    assert evaluation.pop(0) == 0
    assert len(evaluation) >= 3
    assert evaluation.items() <= training.items()


def test_the_score_reaches_callback_metrics_and_the_progress_bar(capsys):
    evaluation = callback(every_n_steps=2)
    trainer = fit(Climber(), evaluation, max_steps=3, enable_progress_bar=True)
    assert trainer.callback_metrics["eval/avg_reward"] == evaluation.result.metrics["avg_reward"] == 3
    assert "eval/avg_reward" in capsys.readouterr().out


def test_our_settings_are_logged_under_our_prefix_and_the_modules_stay():
    logged = fit(Climber(seed=1, num_envs=64), callback(policy="actor"), max_steps=1).logger.hyperparameters
    expected = {"seed": 1, "num_envs": 64, "eval_seed": 1_000_000, "eval_num_envs": 2, "eval_policy": "actor"}
    assert expected.items() <= logged.items()


def test_one_message_says_what_was_recognised(caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    module = Climber()
    module.net = mlp(4, 2)
    fit(module, callback("CartPole-v1", policy="net", normalizer=nn.Tanh(), every_n_steps=1), max_steps=2)
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    (message,) = {each for each in caplog.messages if "RLEvalCallback" in each}
    for part in ("Sequential(obs)", "highest", "Tanh, frozen", "CartPole-v1", "step limit 500", "every step"):
        assert part in message


def test_that_message_counts_one_episode_in_the_singular(caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    fit(Climber(), callback("tests.fakes:Echo", num_episodes=1, every_n_steps=1), max_steps=1)
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert ", 1 row, " in caplog.text
    assert " 1 episode every step" in caplog.text


SETTINGS = {"env": "tests.fakes:Echo", "every_n_steps": "2e0", "num_episodes": 3.0, "env_kwargs": {"length": 5}}


@pytest.mark.parametrize(
    "hparams",
    [
        {f"eval_{name}": value for name, value in SETTINGS.items()},
        {f"eval.{name}": value for name, value in SETTINGS.items()},
        {"eval": SETTINGS, "eval_seed": None, "eval_policy": "None"},
        {"eval": Namespace(**SETTINGS)},
        {"eval": OmegaConf.create({**SETTINGS, "env_kwargs": {"length": "${size}"}, "size": 5})},
    ],
)
def test_hparams_are_a_complete_configuration(hparams):
    logger = fit(Climber(**hparams), RLEvalCallback(), max_steps=4).logger
    assert logger.scores() == [(0, 0), (2, 10), (4, 20)]
    assert logger.column("eval/num_episodes") == [3] * 3


def test_what_is_passed_wins_over_the_hparams():
    logger = fit(
        Climber(batches=2, eval_num_episodes=9, eval_every_n_steps=1), callback(every_n_epochs=1), max_epochs=1
    ).logger
    assert logger.column("eval/num_episodes") == [2, 2]


@pytest.mark.parametrize(
    ("hparams", "ours"),
    [
        ({"eval_freq": 5}, "every_n_steps"),
        ({"n_eval_episodes": 5}, "num_episodes"),
        ({"eval": {"num_episode": 5}}, "num_episodes"),
    ],
)
def test_a_near_miss_among_the_hparams_is_only_a_warning(hparams, ours):
    with pytest.warns(UserWarning, match=f"does not read the hparam.*'{ours}'"):
        assert fit(Climber(**hparams), RLEvalCallback(Echo), max_steps=1).global_step == 1


def with_attributes(**attributes):
    module = Climber()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def pendulums(wrapper):
    return with_attributes(envs=sync(lambda: wrapper(gym.make("Pendulum-v1"))), net=mlp(3, 1))


class RunningMeanStd:
    def __init__(self):
        self.mean = torch.zeros(3)


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (Climber(), {"policy": "actr"}, "no attribute 'actr'. Did you mean 'actor'"),
        (Climber(), {"normalizer": "actor.norm"}, "Actor has no attribute 'norm'"),
        (Climber(), {"step_counter": "env_step"}, "Did you mean 'env_steps'"),
        (Climber(), {"step_counter": "actor"}, "must give a number"),
        (Climber(), {"policy": lambda obs: obs * 2}, "is called with the module"),
        (Climber(), {"policy": lambda module: torch.randn_like}, "samples its actions"),
        (Climber(), {"env": "CartPole-v1"}, r"returned shape \(2, 4\)"),
        (Climber(), {"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        (Climber(), {"env": None}, "no env to evaluate on"),
        (Climber(eval_seed=1, eval={"seed": 2}), {}, "set `seed` twice"),
        (with_attributes(envs=None), {"normalizer": "envs"}, "gives None"),
        (shared := with_attributes(envs=sync(Echo)), {"env": shared.envs}, "is the training env"),
        (shared, {"env": lambda: shared.envs}, "is the training env"),
        (pendulums(wrappers.ClipAction), {"env": "Pendulum-v1", "policy": "net"}, "has ClipAction.*pass the factory"),
        (pendulums(partial(wrappers.FrameStackObservation, stack_size=2)), {"env": "Pendulum-v1"}, "has FrameStackObs"),
        (pendulums(wrappers.NormalizeObservation), {"env": "Pendulum-v1"}, "has NormalizeObservation.*`normalizer`"),
        (
            pendulums(wrappers.NormalizeObservation),
            {"env": lambda: gym.make("Pendulum-v1")},
            "has NormalizeObservation",
        ),
        (
            with_attributes(rms=RunningMeanStd(), net=mlp(3, 1)),
            {"env": "Pendulum-v1", "policy": "net"},
            "normalizer='rms'",
        ),
    ],
)
def test_refusals_come_before_the_first_training_batch(module, settings, message):
    with pytest.raises(EvalError, match=message):
        fit(module, callback(**settings), max_steps=1)
    assert module.env_steps == 0


def test_a_training_env_inside_a_dataset_and_a_normalizer_that_the_agent_never_calls_are_noticed():
    class Rollouts(torch.utils.data.IterableDataset):
        def __init__(self):
            self.env = wrappers.ClipAction(gym.make("Pendulum-v1"))

        def __iter__(self):
            return iter(range(9))

    module = with_attributes(net=mlp(3, 1), train_dataloader=lambda: torch.utils.data.DataLoader(Rollouts()))
    with pytest.raises(EvalError, match="has ClipAction"):
        fit(module, callback("Pendulum-v1", policy="net"), max_steps=1)
    module = Climber()
    module.actor = nn.Linear(3, 1)
    module.actor.obs_rms = type("Statistics", (nn.Module,), {})()
    module.actor.obs_rms.register_buffer("mean", torch.zeros(3))
    with pytest.raises(EvalError, match=r"normalizer='actor\.obs_rms'"):
        fit(module, callback("Pendulum-v1", policy="actor"), max_steps=1)


def test_what_is_not_a_mistake_is_not_refused():
    module = pendulums(lambda env: wrappers.NormalizeReward(wrappers.NormalizeObservation(env)))
    module.eval_env = gym.make("Pendulum-v1")
    for env in ("Pendulum-v1", module.eval_env):
        trainer = fit(module, callback(env, policy="net", normalizer="envs"), max_steps=1)
        assert trainer.callback_metrics["eval/avg_length"] == 200


class FailsAt(Echo):
    def __init__(self, *weights, error=ValueError):
        super().__init__()
        self.weights, self.error = weights, error

    def step(self, action):
        if action[0] in self.weights:
            raise self.error("the simulator fell over")
        return super().step(action)


def test_a_bad_evaluation_is_reported_and_training_goes_on(caplog):
    saver = ModelCheckpoint(monitor="eval/avg_reward", mode="max", save_top_k=-1)
    trainer = fit(Climber(), callback(partial(FailsAt, 1, 2, 4, 5), every_n_steps=1), saver, max_steps=5)
    assert trainer.logger.scores() == [(0, 0), (1, None), (2, None), (3, 3), (4, None), (5, None)]
    assert trainer.logger.column("eval/failed") == [0, 1, 1, 0, 1, 1]
    assert [weight_in(path) for path in saver.best_k_models] == [0, 3]
    assert "eval/avg_reward" not in trainer.callback_metrics
    assert 'raise self.error("the simulator fell over")' in caplog.text


@pytest.mark.parametrize(
    ("failing", "error", "raised", "steps"),
    [
        ((), None, None, 9),
        ((0,), ValueError, EvalError, 0),
        ((2, 3, 4), ValueError, EvalError, 4),
        ((2,), KeyboardInterrupt, SystemExit, 2),
    ],
)
def test_the_envs_are_released_however_training_ends(failing, error, raised, steps, restored_signals):
    built, module = [], Climber()
    trainer = trainer_with(
        callback(lambda: built.append(FailsAt(*failing, error=error)) or built[-1], every_n_steps=1), max_steps=9
    )
    with pytest.raises(raised) if raised else nullcontext():
        trainer.fit(module)
    assert trainer.global_step == steps
    assert {env.closed for env in built} == {True}
    assert module.training


def test_the_whole_module_is_in_eval_mode_while_we_play():
    module, modes = with_attributes(critic=nn.Dropout()), set()
    env = Echo()
    env.step = lambda action: modes.add(module.critic.training) or Echo.step(env, action)
    fit(module, callback(env, policy="actor"), max_steps=1)
    assert (modes, module.critic.training) == ({False}, True)


def test_several_callbacks_keep_to_their_own_prefixes():
    held_out = RLEvalCallback(partial(Echo, 10.0), prefix="held_out", every_n_steps=3)
    saver = ModelCheckpoint(monitor="held_out/avg_reward", mode="max", save_top_k=-1)
    trainer = fit(Climber(held_out_num_episodes=5), callback(every_n_steps=2), held_out, saver, max_steps=4)
    assert trainer.logger.scores() == diagonal(0, 2, 4)
    assert trainer.logger.scores("held_out") == [(0, 0), (3, 30), (4, 40)]
    assert trainer.callback_metrics["held_out/num_episodes"] == 5
    assert [weight_in(path) for path in saver.best_k_models] == [0, 3, 4]


def test_the_monitors_of_the_pytorch_lightning_namespace_act_on_each_score():
    class Legacy(Climbs, pl.LightningModule):
        def configure_callbacks(self):
            return callback(every_n_steps=2)

    saver = pl.callbacks.ModelCheckpoint(monitor="eval/avg_reward", mode="max")
    stopper = pl.callbacks.EarlyStopping("eval/avg_reward", mode="max", patience=2)
    trainer = fit(Legacy({2: 5.0}), saver, stopper, cls=pl.Trainer, logger=pl.loggers.CSVLogger("csv"), max_steps=99)
    assert (weight_in(saver.best_model_path), trainer.global_step) == (2, 6)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_scores_are_right_in_each_precision(precision):
    module = with_attributes(net=nn.Linear(1, 1))
    nn.init.ones_(module.net.weight), nn.init.zeros_(module.net.bias)
    evaluation = callback(policy=lambda m: lambda obs: m.actor(m.net(obs)), every_n_steps=2)
    assert fit(module, evaluation, max_steps=2, precision=precision).logger.scores() == diagonal(0, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_compiled_module_is_scored_on_its_current_weights_and_compiles_nothing_more(workers):
    class Silent(Climber):
        def training_step(self, batch, batch_idx):  # Dynamo cannot trace `self.log`.
            return -self(torch.ones(()))

    def graphs_compiled(*callbacks):
        graphs = []
        torch.compiler.reset()
        module = torch.compile(Silent(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        return fit(module, *callbacks, max_steps=4).logger.scores(), len(graphs)

    assert graphs_compiled(callback(every_n_steps=2, num_workers=workers)) == (diagonal(0, 2, 4), graphs_compiled()[1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"background": True}])
def test_a_module_on_a_gpu_is_scored(settings):
    trainer = fit(Climber(), callback(every_n_steps=2, **settings), max_steps=4, accelerator="gpu", devices=1)
    assert trainer.logger.scores() == diagonal(0, 2, 4)
