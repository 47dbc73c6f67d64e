"""The shell lines of `docs/command.md` and `docs/record.md` work as they are written."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.commands import command, train
from tests.processes import ROOT
from tests.records import lines_in
from tests.training import callback

PAGE = "".join((ROOT / "docs" / name).read_text() for name in ("command.md", "record.md"))
LINES = "".join(re.findall(r"^```bash\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)).splitlines()
PROJECT = """
from tests.cli.test_cli_settings import Swings as Agent
import gymnasium as gym

class Succeeds(gym.Wrapper):
    def step(self, action):
        return *super().step(action)[:4], {"success": True}

def make_env(g=10.0, render_mode=None):
    return Succeeds(gym.make("Pendulum-v1", g=g, render_mode=render_mode, max_episode_steps=2))
"""


@pytest.fixture
def project(monkeypatch):
    Path("my_project.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(Path.cwd())
    import my_project

    for folder in ("ppo/seed0", "ppo/seed1", "sac/seed0", "sac/seed1"):
        train(callback(my_project.make_env, policy="act"), module=my_project.Agent(), folder=f"runs/{folder}")
    yield
    del sys.modules["my_project"]


def test_each_line_scores_and_writes_what_it_says(project):
    for line in LINES:
        line, _, target = line.partition(" > ")
        program, *arguments = shlex.split(line)
        output = command(*arguments).out
        named = "runs/ppo/seed0/step=1.ckpt" if "--module" in arguments else "runs/ppo/seed0"
        assert (program, named in output) == ("rl-eval", True)
        if target:
            documented = set(re.findall(r"`(\w+)`", PAGE))
            assert {key for row in output.splitlines() for key in json.loads(row)} <= documented
    written = "curve.png", "curves.png", "curves.pdf", "scores.tex", "films/step=1-seed=1000000.mp4"
    assert all(Path(name).exists() for name in written)


def test_each_key_of_the_record_is_documented(project):
    line = lines_in("runs/ppo/seed0")[0]
    assert {*line, *line["episodes"][0]} <= set(re.findall(r"`(\w+)`", PAGE.partition("## The format")[2]))
