"""What a worker plays is what this process would play."""

import textwrap
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from rl_eval_callback import Evaluator, evaluate
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.support import foreign
from rl_eval_callback.workers.snapshot import opened, snapshot
from tests.fakes import Echo, identity
from tests.processes import run_script

pytestmark = pytest.mark.usefixtures("clean_exit")

SIMULATOR = """
    import gymnasium as gym, numpy as np

    LEVEL, _hidden, _started = 1.0, 1.0, False
    _APP = {"is_running": False}

    class Sim(gym.Env):
        observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        scale = 1.0

        def __init__(self):
            global _started
            if not _started and not _APP["is_running"]:
                import builtins
                builtins.engine = 1.0
            _started = _APP["is_running"] = True
            self.level = LEVEL

        def reset(self, *, seed=None, options=None):
            return np.ones(1, "f"), {}

        def step(self, action):
            return np.ones(1, "f"), engine * self.level * _hidden * self.scale, True, False, {}
"""


@pytest.fixture
def installed(written, monkeypatch, tmp_path):
    """Writes and imports a package that passes for an installed one."""
    monkeypatch.setattr(foreign, "is_installed", lambda file: file.startswith(str(tmp_path)))
    return written


def imports_inside():
    import configured_sim

    return configured_sim.Sim()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Configured-v0", {}),
        ("Configured-v0", {"num_workers": 1}),
        (lambda: gym.make("Configured-v0"), {"num_workers": 1, "policy_in_workers": False}),
        (imports_inside, {"num_workers": 1}),
    ],
)
def test_settings_made_at_run_time_reach_the_env_but_its_own_state_does_not(env, settings, installed, monkeypatch):
    sim = installed("configured_sim", SIMULATOR)
    monkeypatch.setitem(
        gym.registry, "Configured-v0", gym.envs.registration.EnvSpec("Configured-v0", "configured_sim:Sim")
    )
    sim.Sim()  # Training's.
    sim.LEVEL, sim._hidden, sim.Sim.scale = 2.0, 3.0, 5.0
    with Evaluator(env, num_episodes=1, **settings) as evaluator:
        first = evaluator.evaluate(identity).metrics["avg_reward"]
        sim.LEVEL = 7.0
        assert (first, evaluator.evaluate(identity).metrics["avg_reward"]) == (30, 105)


def test_a_module_that_starts_workers_as_it_is_imported_is_refused_by_the_first_worker():
    Path("unguarded.py").write_text(
        textwrap.dedent("""
            import os
            from rl_eval_callback import evaluate
            from tests.fakes import Echo

            def policy(obs):
                return obs

            depth = int(os.environ.get("DEPTH", "0"))
            os.environ["DEPTH"] = str(depth + 1)
            assert depth < 2, "a worker has started a worker"
            evaluate(policy, Echo, num_workers=1)
        """)
    )
    stderr = run_script("import unguarded", succeeds=False).stderr
    assert '`if __name__ == "__main__":`' in stderr
    assert "a worker has started" not in stderr.rpartition("EvalError")[2]


def test_torchs_settings_are_carried_and_its_backends_can_be_named():
    cudnn = torch.backends.cudnn

    def tells(obs):
        precision = torch.get_float32_matmul_precision() == "medium"
        return obs * (precision + 2 * torch.are_deterministic_algorithms_enabled() + 4 * cudnn.benchmark)

    try:
        torch.set_float32_matmul_precision("medium")
        torch.use_deterministic_algorithms(True)
        cudnn.benchmark = True
        assert evaluate(tells, Echo, num_episodes=1, num_workers=1).metrics["avg_reward"] == 7
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
        cudnn.benchmark = False


def test_a_policys_own_note_of_its_device_moves_with_its_weights(monkeypatch):
    policy = torch.nn.Linear(1, 1)
    policy.device = torch.device("cuda", 0)
    payload = snapshot(Agent.of(policy))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    with opened(payload) as agent:
        assert agent.policy.device == torch.device("cuda", 3)


def test_the_env_is_built_before_the_policy_is_unpickled(installed, monkeypatch):
    monkeypatch.setattr("builtins.app", True, raising=False)
    tasks = installed("needs_the_app", "assert app\ndef policy(obs):\n    return obs * 2")

    def launch():
        import builtins

        builtins.app = True
        return Echo()

    assert evaluate(tasks.policy, launch, num_episodes=1, num_workers=1).metrics["avg_reward"] == 2


class Replay:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)


@pytest.mark.parametrize("holder", [list, Replay])
def test_a_buffer_that_is_only_measured_travels_as_its_length(holder):
    agent = Measures(holder([(index, 1.0) for index in range(50_000)]))
    payload = snapshot(Agent.of(agent.act))
    with opened(payload) as agent:
        assert (len(payload) < 10_000, agent.policy(2)) == (True, 100_000)


class Measures:
    def __init__(self, buffer):
        self.buffer = buffer

    def act(self, obs):
        return obs * len(self.buffer)
