import csv
import sys
from pathlib import Path

import pytest

from examples import dqn
from rl_eval_callback import evaluate


def test_the_endless_epoch_is_scored_in_env_steps_and_its_best_checkpoint_earns_its_score(monkeypatch):
    options = "--total_env_steps 500 --warm_up_env_steps 100 --eval_every_n_steps 200 --eval_num_episodes 4"
    monkeypatch.setattr(sys, "argv", ["dqn.py", *options.split()])
    dqn.main()

    (log,), (checkpoint,) = Path("runs").rglob("metrics.csv"), Path("runs").rglob("*.ckpt")
    scored = [row for row in csv.DictReader(log.read_text().splitlines()) if row["eval/avg_reward"]]
    assert [float(row["eval/step"]) for row in scored] == [0, 200, 400, 500]
    again = evaluate(dqn.DQN.load_from_checkpoint(checkpoint).q, "CartPole-v1", num_episodes=4)
    assert again.metrics["avg_reward"] == pytest.approx(max(float(row["eval/avg_reward"]) for row in scored))
