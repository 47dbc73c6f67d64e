"""Evaluation beside training: nothing dropped, nothing reordered, and a prompt end on any signal."""

import os
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from rl_eval_callback import EvalError
from tests.fakes import Echo
from tests.forked import start_forked
from tests.processes import PATIENCE_S, is_running, start_script, wait_until
from tests.training import Climber, callback, diagonal, fit, trainer_with, weight_in

pytestmark = pytest.mark.usefixtures("clean_exit")


class WaitsForTraining(Echo):
    def __init__(self, trainer_pid):
        assert os.getpid() != trainer_pid, "the env is built only in the worker"
        super().__init__()

    def step(self, action):
        wait_until(Path("trained-3").exists)
        Path("played").touch()
        if action[0] == 4:
            raise ValueError
        return super().step(action)


def test_training_goes_on_until_the_queue_is_full_and_results_keep_their_steps():
    class Tells(Climber):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx < 4 or Path("played").exists(), "the third evaluation did not wait for the first"
            Path(f"trained-{batch_idx}").touch()

    evaluation = callback(WaitsForTraining, env_kwargs={"trainer_pid": os.getpid()}, background=True, every_n_steps=2)
    logger = fit(Tells(), evaluation, max_steps=9).logger
    assert logger.scores() == [(0, 0), (2, 2), (4, None), (6, 6), (8, 8), (9, 9)]
    assert [step for step, row in logger.rows if "eval/step" in row] == [0, 1, 3, 5, 7, 8]


def test_early_stopping_hears_of_background_scores():
    stopper = EarlyStopping("eval/avg_reward", mode="max", patience=2)
    assert fit(Climber({0: 1.0}), callback(background=True, every_n_steps=1), stopper, max_steps=99).global_step <= 4


def test_a_refusal_arrives_as_soon_as_the_worker_is_up():
    with pytest.raises(EvalError, match="returned shape"):
        fit(Climber(), callback("CartPole-v1", background=True, every_n_steps=10**9), max_steps=-1, max_epochs=1)


def test_finished_evaluations_are_logged_when_training_fails_and_the_broken_state_is_not_saved():
    class Fails(Climber):
        def on_train_batch_start(self, *_):
            wait_until(evaluation._session.backlog._queue[0][0].ready)
            self.actor.weight.data.fill_(float("nan"))
            raise ZeroDivisionError

    saver = ModelCheckpoint(monitor="eval/avg_reward", mode="max", save_last=True)
    trainer = trainer_with(evaluation := callback(background=True), saver, max_steps=1)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Fails())
    assert trainer.logger.scores() == diagonal(0)
    assert (weight_in(saver.best_model_path), saver.last_model_path) == (0, "")


def logged_rows():
    return [row for path in Path("csv").rglob("metrics.csv") for row in path.read_text().splitlines()[1:]]


HOVERS = """
    import os, signal, sys, time
    from pathlib import Path
    from lightning.pytorch.loggers import CSVLogger
    from rl_eval_callback.lightning import backlog
    from tests.fakes import Echo
    from tests.training import Climber, callback, fit

    os.setsid()
    backlog.GRACE_S = 1
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.

    class Hovers(Echo):
        def step(self, action):
            if action[0] > 0:
                Path("hovering").touch()
                self.length = 10**9
                time.sleep(0.01)
            return super().step(action)

    settings = {"blocking": {}, "workers": {"num_workers": 1}, "background": {"background": True}}[sys.argv[1]]
    evaluation = callback(Hovers, policy="actor", every_n_steps=1, **settings)  # So a worker imports no Lightning.
    fit(Climber(), evaluation, max_steps=99, logger=CSVLogger("csv"))
"""


@pytest.mark.parametrize(
    ("mode", "number"),
    [
        *((mode, number) for mode in ("blocking", "background") for number in (signal.SIGINT, signal.SIGTERM)),
        ("workers", signal.SIGKILL),
    ],
)
def test_a_signal_ends_the_trainer_and_its_workers_and_the_finished_score_stays(mode, number):
    # One case shows how a whole interpreter exits. In all, the workers are the script's own children.
    is_whole = (mode, number) == ("background", signal.SIGINT)
    start = partial(start_script, collects_at_exit=True) if is_whole else partial(start_forked, forks_workers=False)
    with start(HOVERS, mode) as process:
        try:
            wait_until(lambda: (Path("hovering").exists() and logged_rows()) or process.poll() is not None)
            family = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches the whole group.
            _, stderr = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, family)))
    assert "Traceback" not in stderr
    assert len(logged_rows()) == 1
