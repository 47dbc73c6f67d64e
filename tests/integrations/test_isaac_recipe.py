"""The manual's factory for Isaac Lab, against modules that only note what they are given."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import torch

from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.blueprint import Blueprint
from rl_eval_callback.workers.globals import Globals
from rl_eval_callback.workers.reading import Reader
from rl_eval_callback.workers.watched import Watched
from tests.processes import ROOT


def test_the_app_and_the_env_start_on_the_ranks_gpu(monkeypatch):
    devices, current = [], [2]
    for name, function in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 4,
        "current_device": lambda: current[-1],
        "set_device": current.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    of_the_rank = Blueprint({}, Globals(), Watched({}, Reader()), {}).pickled(pickling.dumps)
    current.append(0)  # As in a new process.
    Blueprint.opened(of_the_rank)

    def note(*_, device="cuda:0", **__):
        devices.append(device)

    stand_in = SimpleNamespace(AppLauncher=note, parse_env_cfg=note)
    for name in ("isaaclab", "isaaclab.app", "isaaclab_tasks", "isaaclab_tasks.utils"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setattr(gym, "make", lambda task, cfg: None)
    recipe = {}
    exec((ROOT / "docs/ecosystem.md").read_text().partition("### Isaac Lab")[2].split("```")[1][6:], recipe)
    recipe["make_env"](num_envs=4)
    assert devices == ["cuda:2", "cuda:2"]
