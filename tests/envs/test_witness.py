"""Kept envs are built again when a new one differs, by whatever way the change took, and only then."""

import os
import sqlite3
import subprocess
import sys
import types
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import Evaluator, evaluate
from tests.clocks import WITNESSING, Clock, use_clock
from tests.fakes import Echo, Opaque, Seeded, Spy, TensorCorridor, identity, sync, zeros

CONFIG = {"goals": [1.0]}
KEY = "WITNESSED_PAY"
LEVEL_OF_THE_DAY = 1.0


def appended():
    goals = []
    for goal in CONFIG["goals"]:
        goals.append(goal)
    return sum(goals)


def in_database(statement):
    with closing(sqlite3.connect("settings")) as connection, connection:
        return connection.execute(statement).fetchone()


def from_a_program():
    return float(subprocess.check_output(["printenv", KEY]))


CHANNELS = {
    "append": (appended, lambda value, patch: patch.setitem(CONFIG, "goals", [value])),
    "variable": (lambda: float(os.environ.get(KEY)), lambda value, patch: patch.setenv(KEY, str(value))),
    "program": (from_a_program, lambda value, patch: patch.setenv(KEY, str(value))),
    "file": (lambda: float(Path("pay").read_text()), lambda value, _: Path("pay").write_text(str(value))),
    "computed name": (
        lambda: globals()["level of the day".upper().replace(" ", "_")],
        lambda value, patch: patch.setitem(globals(), "LEVEL_OF_THE_DAY", value),
    ),
    "database": (
        lambda: float(in_database("pragma user_version")[0]),
        lambda value, _: in_database(f"pragma user_version = {int(value)}"),
    ),
}
SEEN_WITHOUT_A_LOOK = ("append", "variable", "file", "database")


class LateBonus(Echo):
    """Pays its setting at its last step, long after a replay has stopped."""

    def __init__(self, read):
        super().__init__(0.0, length=12)
        self.bonus = read()

    def step(self, action):
        observation, _, done, *rest = super().step(action)
        return observation, self.bonus * done, done, *rest


class InTheSimulator(Echo):
    """Keeps its setting where no attribute shows it."""

    def __init__(self, read):
        super().__init__(0.0)
        self.simulator = (lambda bonus: (bonus for _ in iter(int, 1)))(read())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, next(self.simulator), *rest


def scores(evaluator, change, values):
    found = []
    for value in values:
        change(value)
        found.append(evaluator.evaluate(identity).metrics["avg_reward"])
    return found


@pytest.mark.parametrize(
    "form", [lambda make: make, lambda make: partial(sync, make), lambda make: lambda: Opaque(sync(make))]
)
@pytest.mark.parametrize("env", [LateBonus, InTheSimulator])
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_change_is_followed_whatever_way_it_takes(channel, env, form, monkeypatch):
    read, write = CHANNELS[channel]
    with Evaluator(form(partial(env, read)), num_episodes=2) as evaluator:
        assert scores(evaluator, lambda value: write(value, monkeypatch), [5.0, 50.0, 50.0, 700.0]) == [5, 50, 50, 700]


@pytest.mark.parametrize("simulator", ["isaaclab", "embodichain"])
def test_a_simulator_that_is_merely_imported_changes_nothing(simulator, monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, simulator, types.ModuleType(simulator))
    read, write = CHANNELS["append"]
    with Evaluator(partial(LateBonus, read), num_episodes=2) as evaluator:
        assert scores(evaluator, lambda value: write(value, monkeypatch), [5.0, 50.0]) == [5, 50]
    assert not [each for each in recwarn if "simulator" in str(each.message)]


def test_what_differs_between_any_two_new_envs_or_is_shared_by_all_is_no_change():
    built, log = Spy(), {"steps": 0}

    class Noisy(Echo):
        def __init__(self):
            super().__init__()
            self.name, self.tints, self.log, self.closed = uuid.uuid4().hex, np.random.default_rng(), log, False
            built(self)

        def step(self, action):
            self.log["steps"] += 1
            return super().step(action)

    with Evaluator(Noisy, num_episodes=3) as evaluator:
        evaluator.evaluate(identity)
        kept, counts = [env for env in built.seen if not env.closed], []
        for _ in range(3):
            log["steps"], before = log["steps"] + 100, len(built.seen)
            evaluator.evaluate(identity)
            counts.append(len(built.seen) - before)
        assert ([env for env in built.seen if not env.closed], counts) == (kept, [2, 1, 1])


def test_envs_that_borrow_trainings_statistics_are_kept_as_those_move():
    built = Spy()

    def make():
        built(1)
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    training, policy = make(), lambda obs: (obs[:, 2] > 0).long()
    with Evaluator(make, num_episodes=8) as evaluator:
        for seed in range(4):
            training.reset(seed=seed)
            built.seen.clear()
            result, count = evaluator.evaluate(policy, training), len(built.seen)
            assert result.episodes == evaluate(policy, make, normalizer=training, num_episodes=8).episodes
    assert count == 2  # The witness, and the env from which the recording is taken anew.


@pytest.fixture
def slow(monkeypatch):
    """Makes a factory take two seconds, and notes each build in `slow.built`."""
    clock, built = use_clock(monkeypatch, Clock(), *WITNESSING), Spy()
    built.clock = clock

    def slowed(make):
        def build():
            built(1)
            built.clock.now += 2
            return make()

        return build

    slowed.built = built.seen
    return slowed


@pytest.mark.parametrize("num_envs", [1, 40])
@pytest.mark.parametrize("channel", SEEN_WITHOUT_A_LOOK)
def test_an_env_that_is_slow_to_build_is_built_only_when_something_has_changed(channel, num_envs, slow, monkeypatch):
    read, write = CHANNELS[channel]
    write(5.0, monkeypatch)
    with Evaluator(slow(partial(LateBonus, read)), num_episodes=num_envs) as evaluator:
        evaluator.evaluate(identity)
        slow.built.clear()
        assert (scores(evaluator, bool, range(3)), slow.built) == ([5] * 3, [])
        assert scores(evaluator, lambda value: write(value, monkeypatch), [50.0]) == [50]


def test_a_slow_env_is_looked_at_once_when_any_variable_has_moved(slow, monkeypatch):
    with Evaluator(slow(Echo), num_episodes=3) as evaluator:
        evaluator.evaluate(identity)
        slow.built.clear()
        monkeypatch.setenv("UNRELATED", "1")
        assert (scores(evaluator, bool, range(3)), slow.built) == ([1] * 3, [1])


def test_a_slow_env_follows_a_file_that_an_attribute_names(slow):
    class FromMap(LateBonus):
        def __init__(self):
            self.path = "map.bin"
            super().__init__(lambda: os.stat(self.path).st_size)  # Python's `open` does not see it.

    with Evaluator(slow(FromMap), num_episodes=2) as evaluator:
        assert scores(evaluator, lambda size: Path("map.bin").write_bytes(b"x" * size), [3, 7]) == [3, 7]


MAP = Path("named.bin")


class FromGlobalPath(LateBonus):
    def __init__(self):
        super().__init__(lambda: os.stat(MAP).st_size)


def size_of_map():
    return os.stat("named.bin").st_size


@pytest.mark.parametrize(
    "make",
    [
        FromGlobalPath,
        lambda: LateBonus(size_of_map),
        partial(lambda path: LateBonus(lambda: os.stat(path).st_size), "named.bin"),
    ],
    ids=["global", "in a function", "argument"],
)
def test_a_slow_env_follows_a_file_that_its_code_names(make, slow):
    with Evaluator(slow(make), num_episodes=2) as evaluator:
        assert scores(evaluator, lambda size: MAP.write_bytes(b"x" * size), [3, 7]) == [3, 7]


@pytest.mark.parametrize("address", ["{}.db", "file:{}.db?mode=ro"])
def test_a_slow_env_follows_a_database_with_a_computed_name_and_a_writer_that_stays_connected(address, slow):
    def read():
        with closing(sqlite3.connect(address.format("levels"), uri=True)) as connection:
            return connection.execute("pragma user_version").fetchone()[0]

    with closing(sqlite3.connect("levels.db")) as writer:
        writer.execute("pragma journal_mode = wal")
        with Evaluator(slow(partial(LateBonus, read)), num_episodes=1) as evaluator:
            found = scores(evaluator, lambda value: writer.execute(f"pragma user_version = {value}"), [10, 50, 70])
    assert found == [10, 50, 70]


def test_a_slow_env_that_logs_to_a_database_is_kept(slow):
    class Logs(Echo):
        def __init__(self):
            super().__init__()
            in_database("create table if not exists log (text)")

        def step(self, action):
            in_database("insert into log values (zeroblob(5000))")
            return super().step(action)

    with Evaluator(slow(Logs), num_episodes=1) as evaluator:
        evaluator.evaluate(identity)
        slow.built.clear()
        found = scores(evaluator, lambda _: in_database("insert into log values (zeroblob(5000))"), range(2))
        assert (found, slow.built) == ([1] * 2, [])


STEPS = {"count": 0}


def test_what_trainings_env_counts_does_not_build_a_slow_env(slow):
    class Counts(Echo):
        def step(self, action):
            STEPS["count"] += 1
            return super().step(action)

    training = Counts()
    training.reset()
    with Evaluator(slow(Counts), num_episodes=2) as evaluator:
        evaluator.evaluate(identity)
        slow.built.clear()
        assert (scores(evaluator, lambda _: training.step([0]), range(3)), slow.built) == ([1] * 3, [])


@pytest.mark.parametrize("fault", ["refuses a second", "starts only once", "ends at any close"])
def test_a_simulator_that_allows_one_instance_keeps_working(fault):
    server = Spy()  # We do not look into it, as we cannot into a simulator.
    server.clients = server.builds = 0

    class Client(Echo):
        def __init__(self):
            if (server.clients and fault == "refuses a second") or (server.builds and fault == "starts only once"):
                raise RuntimeError("The simulator is running already.")
            super().__init__(3.0)
            server.clients, server.builds = 1, server.builds + 1

        def step(self, action):
            assert server.clients
            return super().step(action)

        def close(self):
            server.clients = 0

    with Evaluator(Client, num_episodes=2, num_envs=1) as evaluator:
        assert scores(evaluator, bool, range(4)) == [3] * 4


@pytest.mark.parametrize("channel", SEEN_WITHOUT_A_LOOK)
def test_a_simulator_that_cannot_be_built_again_is_kept_and_a_change_is_told(channel, monkeypatch):
    (read, write), built = CHANNELS[channel], Spy()

    class Isaac(TensorCorridor, type("Base", (), {"__module__": "isaaclab.envs"})):
        def __init__(self):
            super().__init__(2, (int(read()),))
            built(1)

    write(5.0, monkeypatch)
    with Evaluator(Isaac, num_episodes=2) as evaluator:
        assert [evaluator.evaluate(zeros).metrics["avg_reward"] for _ in range(2)] == [5, 5]
        write(50.0, monkeypatch)
        with pytest.warns(UserWarning, match="allows one env in a process, so it is not built again"):
            assert evaluator.evaluate(zeros).metrics["avg_reward"] == 5
    assert built.seen == [1]


def test_a_factory_may_name_a_module_whose_getattr_raises(written):
    wrappers = written("versioned", "def __getattr__(name): raise ImportError(name)\ndef same_v1(env): return env")
    make = written(
        "naming", "import versioned\nfrom tests.fakes import Echo\ndef make(): return versioned.same_v1(Echo(2))"
    ).make
    for env in (make, lambda: wrappers.same_v1(Echo(2))):
        for settings in ({}, {"num_workers": 1, "policy_in_workers": False}):
            assert evaluate(identity, env, num_episodes=1, **settings).returns.tolist() == [2]


def test_looking_leaves_the_process_as_it_was():
    before = open, type(os.environ).__getitem__, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    with Evaluator(lambda: Seeded(Echo()), num_episodes=2) as evaluator:
        scores(evaluator, bool, range(2))
    assert before == (
        open,
        type(os.environ).__getitem__,
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.parametrize("make", [Echo, lambda: sync(Echo), lambda: Opaque(sync(Echo))])
def test_a_factory_that_hands_out_one_env_does_not_get_it_closed_by_a_look(make):
    env = make()
    with Evaluator(lambda: env, num_episodes=2, num_envs=1) as evaluator:
        assert scores(evaluator, bool, range(3)) == [1] * 3
        assert not env.closed


def test_an_env_that_appends_to_a_file_that_it_reads_can_start_over():
    class Journals(Echo):
        def __init__(self):
            super().__init__()
            self.has_history = Path("journal").read_text() is not None

        def step(self, action):
            with Path("journal").open("a") as journal:
                print(np.random.rand(), file=journal)
            return super().step(action)

    Path("journal").write_text("start")
    assert evaluate(identity, Journals, num_episodes=2).returns.tolist() == [1, 1]
