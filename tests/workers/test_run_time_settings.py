"""Settings that are made at run time hold in workers, and from one evaluation to the next."""

import os
from argparse import Namespace
from functools import partial, wraps
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import pendulum
from omegaconf import OmegaConf

from rl_eval_callback import EvalError, Evaluator, evaluate
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.workers.snapshot import snapshot
from tests.fakes import Echo, Opaque, Spy, identity, sync
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.usefixtures("clean_exit")

LAB = """
    import dataclasses, functools, os, pathlib
    import gymnasium as gym, numpy as np
    from omegaconf import OmegaConf

    @dataclasses.dataclass
    class Physics:
        level: int = 1
        folder: pathlib.Path = pathlib.Path("runs")

    @dataclasses.dataclass
    class Config:
        physics: Physics = dataclasses.field(default_factory=Physics)

    NESTED, OMEGA, FOLDER, LEVELS = Config(), OmegaConf.create({"level": 1}), pathlib.Path("1"), [1] * 300
    MAP, COUNTED, DEFAULT, REWARDS = np.ones((200, 200)), {"level": 1, "reads": 0}, {"level": 1}, {"dense": lambda: 1}
    CACHED, _lazy = 1, None

    def lazy():
        global _lazy
        _lazy = _lazy or Physics()
        return _lazy

    def counted():
        COUNTED["reads"] += 1
        return COUNTED["level"]

    def by_default(table=DEFAULT):
        return table["level"]

    def imported_late():
        import lab_settings
        return getattr(lab_settings, "LEVEL", 1)

    @functools.lru_cache
    def cached():
        return CACHED

    def shaping():
        return 1

    class Body:
        level = 1

        def __init__(self):
            self.engine = Physics()
            self.engine.level = self.level

        def bonus(self):
            return 1

    def read_all():
        return {
            "nested": NESTED.physics.level, "omegaconf": OMEGA.level, "path": int(FOLDER.name), "list": LEVELS[-1],
            "array": MAP[7, 7], "lazy": lazy().level, "counted": counted(), "default": by_default(),
            "late": imported_late(), "function": shaping(), "registry": REWARDS["dense"](), "cached": cached(),
            "class": Body().engine.level, "method": Body().bonus(), "environ": int(os.environ.get("LAB_LEVEL", 1)),
        }

    class Lab(gym.Env):
        observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

        def __init__(self):
            self.read = read_all()

        def reset(self, *, seed=None, options=None):
            return np.ones(1, "f"), {}

        def step(self, action):
            return np.ones(1, "f"), 0.0, True, False, {"metrics": self.read}

    def policy(obs):
        return obs * min(read_all().values())
"""


@pytest.fixture
def lab(written, monkeypatch):
    settings, lab = written("lab_settings", ""), written("lab", LAB)

    def set_all(level):
        lab.NESTED.physics.level = lab.OMEGA.level = lab.lazy().level = settings.LEVEL = lab.Body.level = level
        lab.FOLDER, lab.LEVELS[-1], lab.MAP[7, 7] = Path(str(level)), level, level
        lab.COUNTED["level"] = lab.DEFAULT["level"] = level
        lab.shaping = lab.REWARDS["dense"] = lab.Body.bonus = lambda *_: level
        monkeypatch.setenv("LAB_LEVEL", str(level))

    lab.set_all, lab.CACHED = set_all, 9
    return lab


def read_by_the_env(evaluator):
    return evaluator.evaluate(identity).episodes[0].info


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"num_workers": 1, "policy_in_workers": False}])
def test_an_env_is_built_with_the_settings_as_they_are_at_each_evaluation(lab, settings):
    lab.set_all(3)
    with Evaluator(lab.Lab, num_episodes=1, **settings) as evaluator:
        assert read_by_the_env(evaluator) == dict.fromkeys(lab.read_all(), 3) | {"cached": 9}
        lab.set_all(5)
        assert read_by_the_env(evaluator) == dict.fromkeys(lab.read_all(), 5) | {"cached": 9}


def test_a_policy_in_a_worker_reads_the_settings_as_they_are_at_each_evaluation(lab):
    with Evaluator(Echo, num_episodes=1, num_workers=1) as evaluator:
        for level in (3, 5):
            lab.set_all(level)
            assert evaluator.evaluate(lab.policy).returns.tolist() == [level]


PRESETS = """
    import dataclasses, os, threading
    from tests.fakes import Echo

    @dataclasses.dataclass(frozen=True)
    class Level:
        pay: float

    @dataclasses.dataclass
    class Server:
        pid: int
        lock: object

    class Simulator:
        def __init__(self):
            self.is_ready, self.gravity = False, 0

        def start(self):
            self.is_ready, self.pid = True, os.getpid()

    SIMULATOR = Simulator()
    EASY, HARD = Level(1), Level(10)
    LEVEL, RUN, _server = EASY, {"id": os.getpid(), "lock": threading.Lock(), "bonus": 100}, None

    def make_env():
        global _server
        _server = _server or Server(os.getpid(), threading.Lock())
        SIMULATOR.is_ready or SIMULATOR.start()
        assert _server.pid == SIMULATOR.pid == os.getpid()
        return Echo((LEVEL.pay + EASY.pay) * (LEVEL is HARD) + RUN["bonus"] + SIMULATOR.gravity)
"""


def test_a_preset_is_chosen_and_not_written_over_and_each_process_keeps_its_own_machinery(written):
    presets = written("presets", PRESETS)
    presets.LEVEL, presets.SIMULATOR.gravity = presets.HARD, 1000
    play = partial(evaluate, identity, presets.make_env, num_episodes=1, policy_in_workers=False)
    assert play().returns.tolist() == play(num_workers=1).returns.tolist() == [10 + 1 + 100 + 1000]
    presets.RUN["bonus"] = 5
    with pytest.raises(EvalError, match=r"`presets.RUN` is not the same"):
        play(num_workers=1)


def test_what_trainings_env_counts_in_a_shared_object_is_no_setting():
    built = Spy()

    class Counts(Echo):
        def __init__(self, profile):
            super().__init__()
            self.profile = built(1) or profile

        def step(self, action):
            self.profile.steps += 1
            return super().step(action)

    with Evaluator(Counts, env_kwargs={"profile": (profile := Namespace(steps=0))}, num_episodes=4) as evaluator:
        evaluator.evaluate(identity)
        built.seen.clear()
        profile.steps += 100
        evaluator.evaluate(identity)
    assert len(built.seen) == 1  # The witness.


def test_a_variable_that_the_program_has_not_set_is_not_sent():
    payload = snapshot(Agent.of(lambda obs: obs * len(os.environ["PATH"])))
    assert os.environ["PATH"].encode() not in payload


CONFIGS = [Namespace(level=1, folder=Path("runs")), OmegaConf.create({"level": 1})]


@pytest.mark.parametrize("config", CONFIGS)
def test_a_config_that_the_factory_closes_over_may_change_and_envs_are_kept_while_it_does_not(config):
    built, config.level = Spy(), 1
    with Evaluator(lambda: built(1) or Echo(config.level), num_episodes=3) as evaluator:
        evaluator.evaluate(identity)
        built.seen.clear()
        assert (evaluator.evaluate(identity).returns.tolist(), len(built.seen)) == ([1] * 3, 1)  # The witness.
        config.level = 5
        assert evaluator.evaluate(identity).returns.tolist() == [5] * 3


class Curriculum(Climber):
    level = 1

    def make_env(self):
        return Echo(10 * self.level + self.global_step)

    def on_train_batch_start(self, *_):
        self.level += 1


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}])
def test_a_factory_that_is_a_method_of_the_module_follows_it(settings):
    module = Curriculum()
    evaluation = callback(module.make_env, policy=lambda _: identity, every_n_steps=1, **settings)
    assert list(dict(fit(module, evaluation, max_steps=2).logger.scores()).values()) == [10, 21, 32]


def test_the_modules_other_attributes_are_no_settings_although_the_env_has_namesakes():
    built = Spy()

    class Namesakes(Echo):
        def __init__(self):
            super().__init__()
            self.actor = self.env_steps = built(1)

    class Builds(Climber):
        def make_env(self):
            return Namesakes()

    counts = []
    for steps in (1, 4):
        built.seen.clear()
        fit(module := Builds(), callback(module.make_env, every_n_steps=1), max_steps=steps)
        counts.append(len(built.seen))
    assert counts[1] - counts[0] == 3  # A witness for each further evaluation, and neither of its two envs.


def test_a_patch_that_is_taken_back_leaves_the_worker_too(lab, monkeypatch):
    with Evaluator(lab.Lab, num_episodes=1, num_workers=1, policy_in_workers=False) as evaluator:
        with monkeypatch.context() as patch:
            patch.setattr(lab, "shaping", lambda: 5)
            assert read_by_the_env(evaluator)["function"] == 5
        assert read_by_the_env(evaluator)["function"] == 1


def test_the_constants_of_gymnasiums_own_tasks_are_settings(monkeypatch):
    play = partial(evaluate, lambda obs: obs[:, :1] * 0, "Pendulum-v1", num_episodes=2, max_episode_steps=5)
    usual = play().episodes
    monkeypatch.setattr(pendulum, "DEFAULT_X", 0.1)
    assert usual != play().episodes == play(num_workers=1, policy_in_workers=False).episodes


def test_a_worker_follows_the_working_folder_and_the_import_path(written, monkeypatch, tmp_path):
    for name in "12":
        Path(name).mkdir()
    monkeypatch.chdir("1")
    with Evaluator(lambda: Echo(int(Path(os.getcwd()).name)), num_episodes=1, num_workers=1) as evaluator:
        assert evaluator.evaluate(identity).returns.tolist() == [1]
        monkeypatch.chdir("../2")
        monkeypatch.syspath_prepend(tmp_path / "2")
        assert evaluator.evaluate(written("late", "def act(obs): return 3 * obs").act).returns.tolist() == [6]


def test_a_file_that_was_edited_after_its_import_is_refused_unless_only_comments_moved(written):
    model = written("model", "def act(obs): return 3 * obs")
    Path("model.py").write_text("# Triples.\n\ndef act(obs): return 3 * obs")
    assert evaluate(model.act, Echo, num_episodes=1, num_workers=1).returns.tolist() == [3]
    Path("model.py").write_text("def act(obs): return 4 * obs")
    with pytest.raises(EvalError, match=r"`model.act` is not the same in a worker"):
        evaluate(model.act, Echo, num_episodes=1, num_workers=1)


def test_a_wrapper_that_a_decorator_generates_anew_in_each_process_is_no_edit(written):
    source = """
        import functools, os

        def checked(function):
            scope = {"function": function}
            exec(f"def wrapper(obs): return function(obs) if {os.getpid()} else None", scope)
            return functools.wraps(function)(scope["wrapper"])

        @checked
        def triple(obs):
            return 3 * obs

        def act(obs):
            return triple(obs)
    """
    assert evaluate(written("model", source).act, Echo, num_episodes=1, num_workers=1).returns.tolist() == [3]


def test_a_patch_that_keeps_the_name_of_what_it_replaces_is_refused(lab):
    lab.shaping = wraps(lab.shaping)(lambda: 5)
    with pytest.raises(EvalError, match=r"`lab.shaping` is not the same in a worker.*inside the env factory"):
        evaluate(identity, lab.Lab, num_episodes=1, num_workers=1, policy_in_workers=False)


class MissingDependency:
    def __getattribute__(self, name):
        raise ModuleNotFoundError("optional")


OPTIONAL = MissingDependency()


def test_what_stands_in_for_a_missing_dependency_is_passed_over():
    def policy(obs):
        return obs if len(obs) else OPTIONAL.act(obs)

    assert evaluate(policy, lambda: Echo(2) if policy else OPTIONAL.make(), num_episodes=1).returns.tolist() == [2]


@pytest.mark.parametrize("library", [torch, np])
def test_a_view_stays_one_in_a_worker(library):
    class Padded:
        def __init__(self):
            self.padded = library.zeros((1, 3))
            self.middle = self.padded[:, 1:2]

        def __call__(self, obs):
            self.middle[:] = 3 * obs
            return self.padded.sum(1)[:, None] * 1

    policy = Padded()
    assert evaluate(policy, partial(Echo, 2.0), num_episodes=1, num_workers=1).returns.tolist() == [6]


@pytest.mark.parametrize("vector", [lambda make: make(), lambda make: Opaque(sync(make, 1))])
def test_an_env_that_scales_its_action_in_place_does_not_change_the_record(vector):
    class Scales(Echo):
        action_space = gym.spaces.Box(-1, 1, (1,))

        def step(self, action):
            action *= 10
            return super().step(action)

    metrics = {"action": lambda episode: episode["action"].sum()}
    found = evaluate(identity, lambda: vector(lambda: Scales(0.5)), num_episodes=1, episode_metrics=metrics).metrics
    assert (found["avg_reward"], found["metrics/action"], found["out_of_bounds_rate"]) == (5, 0.5, 0)
