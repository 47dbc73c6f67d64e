"""What a worker's own envs write is that worker's. The rest follows the trainer, entry by entry."""

import signal
from functools import partial
from pathlib import Path

import pytest

from rl_eval_callback import Evaluator, evaluate
from tests.fakes import Echo, identity, zeros

pytestmark = pytest.mark.usefixtures("clean_exit")
REMOTE = {"num_workers": 1, "policy_in_workers": False}

ENGINE = """
    import os
    from tests.plain_envs import Hallway

    STATE = {"started": False, "pay": 1, "steps": 0}
    ASSETS, BACKEND, _table = "default", "mock", None

    class Engine(Hallway):
        def __init__(self):
            global _table
            assert ASSETS is not None
            if BACKEND == "real" and not STATE["started"]:
                STATE["started"], os.engine = True, 1
            _table = _table or [len(ASSETS)]  # Made once, of a setting.
            super().__init__(pay=STATE["pay"] * _table[0] * (os.engine if BACKEND == "real" else 0))

        def step(self, action):
            STATE["steps"] += 1
            with open("players", "a") as players:
                print(os.getpid(), self.name, file=players)
            return super().step(action)

        def reset(self, **keywords):
            vars(self).setdefault("name", os.urandom(4).hex())
            return super().reset(**keywords)
"""


@pytest.fixture
def engine(written, monkeypatch):
    monkeypatch.setattr("os.engine", None, raising=False)
    return partial(written, "engine")


def pay_of(evaluator):
    """The first episode has two steps, of which the policy gets one right."""
    return evaluator.evaluate(zeros).returns[0] - 2


@pytest.mark.parametrize("default", ['"default"', "None"], ids=["optional", "required"])
@pytest.mark.workers_without_torch
def test_a_worker_starts_its_own_simulator_and_makes_its_caches_of_the_trainers_settings(engine, default):
    module = engine(ENGINE.replace('"default"', default))
    module.ASSETS, module.BACKEND, module.STATE["pay"] = "abc", "real", 5
    module.Engine()  # Training's.
    with Evaluator(module.Engine, num_episodes=1, seed=0, **REMOTE) as evaluator:
        assert pay_of(evaluator) == 15
        module.STATE["pay"] = 7
        assert pay_of(evaluator) == 21


@pytest.mark.workers_without_torch
def test_a_worker_keeps_its_envs_while_only_trainings_env_counts(engine):
    module = engine(ENGINE)
    with Evaluator(module.Engine, num_episodes=2, seed=0, **REMOTE) as evaluator:
        players = []
        for _ in range(3):
            Path("players").write_text("")
            evaluator.evaluate(zeros)
            players.append(set(Path("players").read_text().splitlines()))
            module.STATE["steps"] += 100
    assert len(players[0] & players[1] & players[2]) == 2


SINGLE_USE = """
    from tests.fakes import TensorCorridor

    LENGTH = 3

    class Isaac(TensorCorridor, type("Base", (), {"__module__": "isaaclab.envs"})):
        def __init__(self):
            import builtins
            assert not hasattr(builtins, "app"), "it would hang"
            builtins.app = True
            super().__init__(2, (LENGTH,))
"""


def test_a_single_use_simulator_gets_the_settings_before_its_one_build_and_tells_of_later_ones(written):
    module = written("single_use", SINGLE_USE)
    module.LENGTH = 5
    with Evaluator(module.Isaac, num_episodes=2, **REMOTE) as evaluator:
        assert evaluator.evaluate(zeros).returns.tolist() == [5, 5]
        module.LENGTH = 9
        with pytest.warns(UserWarning, match="not built again, although a value that its code names has changed"):
            assert evaluator.evaluate(zeros).returns.tolist() == [5, 5]
        evaluator.close()
        assert evaluator.evaluate(zeros).returns.tolist() == [9, 9]


def score_with_a_signal_handler(backend):
    def launch():
        signal.signal(signal.SIGABRT, lambda *_: None)
        return Echo(2)

    return evaluate(identity, launch, num_episodes=1, num_workers=1, backend=backend).returns.tolist()


def test_an_env_may_set_a_signal_handler_as_it_is_built():
    assert score_with_a_signal_handler("local") == [2]
