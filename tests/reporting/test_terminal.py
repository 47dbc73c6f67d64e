"""A long evaluation shows its episode and step, beside either of Lightning's bars."""

import re

import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from rl_eval_callback import evaluate
from rl_eval_callback.reporting import terminal
from rl_eval_callback.rollout import observers
from tests.fakes import Echo, identity
from tests.training import Climber, callback, diagonal, fit


@pytest.fixture(autouse=True)
def every_evaluation_is_long(monkeypatch):
    monkeypatch.setattr(terminal, "QUIET_S", 0)
    monkeypatch.setattr(observers, "PROGRESS_INTERVAL_S", 0)


@pytest.mark.parametrize(
    ("bar", "pattern"),
    [
        (TQDMProgressBar, r"eval: 1/2 episodes.*step 4"),
        (lambda: RichProgressBar(console_kwargs={"force_terminal": True}), r"eval, step 4.*1/2"),
    ],
)
def test_progress_shows_the_episode_and_the_step(bar, pattern, capsys):
    evaluation = callback(env_kwargs={"length": 5, "value": 0.2}, num_envs=1, every_n_steps=2)
    trainer = fit(Climber(batches=3), evaluation, bar(), max_epochs=1, enable_progress_bar=True)
    output = capsys.readouterr().out
    assert re.search(pattern, output)
    assert "3/3" in output
    assert trainer.logger.column("eval/failed") == [0] * 3


def test_nothing_is_drawn_when_bars_are_off_or_there_is_no_terminal(capsys):
    assert fit(Climber(), callback(), max_steps=1).logger.scores() == diagonal(0, 1)
    evaluate(identity, Echo)
    output = capsys.readouterr()
    assert "episodes |" not in output.out + output.err
