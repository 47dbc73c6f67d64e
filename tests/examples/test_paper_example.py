import sys
from pathlib import Path

import pytest

from examples import paper
from tests.processes import ROOT
from tests.records import curves, lines_in


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:You're resuming from a checkpoint")
def test_the_paper_example_makes_its_figure_and_table_and_the_preempted_run_has_its_whole_curve(monkeypatch):
    small = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "eval_num_episodes": 2}
    monkeypatch.setattr(paper, "HPARAMS", paper.HPARAMS | small)
    monkeypatch.setattr(paper.torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(sys, "argv", ["paper.py", "--total_env_steps=64", "--eval_every_n_steps=32"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    paper.main()

    assert [len(line["resumed"]) for line in lines_in("runs/paper/fast/seed1")] == [0, 0, 1, 0]
    assert [[step for step, _ in curve] for curve in curves("runs/paper").values()] == [[0, 32, 64]] * 6
    heading, _, *rows = Path("runs/paper/scores.md").read_text().splitlines()[:4]
    assert heading.endswith("| final | best (optimistic) | held-out |")
    assert [row.split(" | ")[:3] for row in rows] == [
        [f"| learning rate {rate}", "return", "3"] for rate in (0.002, 0.0005)
    ]
    assert Path("runs/paper/curves.png").read_bytes().startswith(b"\x89PNG")
