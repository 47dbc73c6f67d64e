"""Workers change nothing but the time, and their faults end promptly with nothing left behind."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from torch import nn
from torch.distributions import Beta

from rl_eval_callback import EvalError, Evaluator, evaluate
from rl_eval_callback.dispatch import dispatcher
from tests.clocks import StepClock, use_clock
from tests.fakes import SEED, Corridor, Echo, Opaque, TensorCorridor, identity, mlp, sync, zeros
from tests.plain_envs import Timed
from tests.processes import PATIENCE_S, run_script, wait_until

pytestmark = pytest.mark.usefixtures("clean_exit")


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 1)

    def forward(self, obs, state=None):
        return (state := self.cell(obs, state)) * 2, state


def assert_the_bits_are_those_of_one_process(**backend):
    settings = {"num_episodes": 11, "num_envs": 3, "max_episode_steps": 40}
    wide = nn.Sequential(mlp(3, 348), mlp(348, 1, width=256))
    training = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    training.reset(seed=0), training.reset(seed=1)
    subjects = [(mlp(3, 1), None), (wide, nn.LayerNorm(3)), (Remembers(), None), (mlp(3, 1), training)]
    with Evaluator("Pendulum-v1", **settings) as alone, Evaluator("Pendulum-v1", **settings, **backend) as shared:
        for subject in subjects:
            assert shared.evaluate(*subject).episodes == alone.evaluate(*subject).episodes
        wide[0][0].weight.data += 1
        assert shared.evaluate(wide).episodes == alone.evaluate(wide).episodes


def test_the_bits_are_those_of_one_process():
    assert_the_bits_are_those_of_one_process(num_workers=3)


@pytest.mark.parametrize(
    ("env", "policy", "settings"),
    [
        (Echo, lambda obs: Beta(obs * 0.3, obs * 0.4), {"deterministic": False}),
        (partial(TensorCorridor, lengths=(1, 5, 2, 9, 4)), zeros, {}),
    ],
)
def test_rounds_that_share_a_generator_are_handed_out_whole(env, policy, settings):
    alone, shared = (evaluate(policy, env, num_episodes=10, num_envs=3, num_workers=n, **settings) for n in (0, 2))
    assert shared.episodes == alone.episodes


@pytest.mark.parametrize(("first", "score"), [("torch", 3), ("numpy", 0)])
def test_a_worker_loads_torch_and_numpy_in_the_scripts_order(first, score):
    script = f"""
        import {first}, sys, torch
        from rl_eval_callback import evaluate
        from tests.fakes import Echo

        def policy(obs):
            packages = [name.partition(".")[0] for name in list(sys.modules)]
            return torch.full_like(obs, 3 * (packages.index("torch") < packages.index("numpy")))

        print(*(evaluate(policy, Echo, num_episodes=1, num_workers=count).returns[0] for count in (0, 1)))
    """
    assert run_script(script).stdout.split() == [f"{score}.0"] * 2


def test_workers_serve_a_script_without_a_main_guard_and_with_its_own_classes_and_ids():
    script = """
        import gymnasium as gym, torch
        from rl_eval_callback import evaluate
        from tests.fakes import Echo

        class Mine(Echo):
            def step(self, action):
                assert torch.get_num_threads() == 1
                return super().step(action)

        class Triples(torch.nn.Module):
            def forward(self, obs):
                return obs * FACTOR

        FACTOR = 3
        gym.register("Mine-v0", "__main__:Mine", kwargs={"value": 2.0})
        for env in ("Mine-v0", lambda: gym.make("Mine-v0")):
            print(evaluate(Triples(), env, num_workers=1, num_episodes=1).metrics["avg_reward"])
    """
    output = run_script(script)
    assert (output.stdout.split(), output.stderr) == (["6.0", "6.0"], "")


def test_a_worker_with_a_large_env_is_started_only_once():
    class Large(Echo):
        def __init__(self):
            super().__init__(value=os.getpid() % 2**20)
            self.world = b"x" * 400_000_000
            time.sleep(1.1)  # Pools that restart a worker which has grown look about once a second.

    with Evaluator(Large, num_episodes=1, num_workers=1) as shared:
        assert shared.evaluate(identity).episodes == shared.evaluate(identity).episodes


CONFIG = {"value": 1.0}


def configured():
    return Echo(CONFIG["value"])


def test_a_factory_sees_configuration_that_was_changed_after_its_import(monkeypatch):
    monkeypatch.setitem(CONFIG, "value", 7.0)
    assert evaluate(identity, configured, num_workers=1).metrics["avg_reward"] == 7


def test_a_program_that_never_closes_its_evaluator_exits_quietly():
    script = """
        from rl_eval_callback import Evaluator
        from tests.fakes import Echo
        evaluator = Evaluator(Echo, num_workers=1, num_episodes=1)
        print(evaluator.evaluate(lambda obs: obs).metrics["avg_reward"])
    """
    output = run_script(script, collects_at_exit=True)
    assert (output.stdout, output.stderr) == ("1.0\n", "")


class Misbehaves(Corridor):
    """In the middle of episode 2, as many times as there are tickets in the working folder."""

    def __init__(self, how):
        super().__init__((4, 6))
        self.how = how

    def step(self, action):
        if self.seeds[-1] == SEED + 2 and self.t == 2 and (tickets := list(Path().glob("ticket*"))):
            tickets[0].unlink()
            self.how()
        return super().step(action)


def misbehaving(how, times):
    for number in range(times):
        Path(f"ticket{number}").touch()
    return partial(Misbehaves, how)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_a_killed_workers_episodes_are_replayed_once(backend):
    with Evaluator(misbehaving(die, 1), num_episodes=4, num_workers=2, backend=backend) as shared:
        assert shared.evaluate(zeros).lengths.tolist() == [4, 6, 4, 6]
        assert not list(Path().glob("ticket*"))
        misbehaving(die, 2)
        with pytest.raises(EvalError, match="died twice"):
            shared.evaluate(zeros)
        assert shared.evaluate(zeros).lengths.tolist() == [4, 6, 4, 6]


def test_a_killed_workers_episodes_are_replayed_once():
    assert_a_killed_workers_episodes_are_replayed_once("local")


def test_an_envs_error_arrives_with_its_traceback_episode_and_seed():
    with Evaluator(misbehaving(lambda: 1 / 0, 1), num_episodes=4, num_workers=1) as shared:
        with pytest.raises(EvalError, match=r"episode 2 \(seed 1000002\), step 3 raised ZeroDivisionError") as caught:
            shared.evaluate(zeros)
        assert "self.how()" in str(caught.value.__cause__)
        assert shared.evaluate(zeros).metrics["avg_length"] == 5


@pytest.mark.parametrize("backend", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_an_env_that_blocks_forever_is_stopped(backend):
    with pytest.raises(EvalError, match=r"no step for 1 s.*`worker_timeout`"):
        evaluate(zeros, misbehaving(partial(time.sleep, 10**6), 1), num_workers=1, worker_timeout=1, backend=backend)


def test_a_slow_env_that_keeps_stepping_is_not_stopped(monkeypatch):
    use_clock(monkeypatch, StepClock(), "workers.channel")
    env = partial(Timed, 12, pause=0.2)
    assert evaluate(zeros, env, num_episodes=1, num_workers=1, worker_timeout=2).metrics["avg_length"] == 12


@pytest.mark.ray
def test_a_ray_that_the_user_has_shut_down_is_not_started_again():
    import ray

    with Evaluator(Echo, num_episodes=1, backend="ray") as shared:
        shared.evaluate(identity)
        ray.shutdown()
        with pytest.raises(EvalError, match="Ray was shut down"):
            shared.evaluate(identity)
        assert not ray.is_initialized()


def test_a_death_is_noticed_although_the_envs_own_subprocess_lives_on():
    def forks_and_dies():
        if os.fork() == 0:
            wait_until(Path("noticed").exists)
            os._exit(0)
        die()

    with pytest.raises(EvalError, match="died twice"):
        evaluate(zeros, misbehaving(forks_and_dies, 2), num_episodes=4, num_workers=1, worker_timeout=PATIENCE_S // 2)
    Path("noticed").touch()


def test_a_worker_closes_its_envs_and_may_have_subprocesses_of_its_own():
    class Tells(Corridor):
        def close(self):
            Path(f"closed-{self.total_steps > 0}").touch()

    assert evaluate(zeros, lambda: gym.vector.AsyncVectorEnv([Tells] * 2), num_workers=1).metrics["avg_length"] == 3
    assert Path("closed-True").exists()


def test_on_step_is_refused_with_workers():
    with pytest.raises(EvalError, match="this process only"):
        evaluate(identity, Echo, num_workers=1, on_step=print)


def test_a_long_evaluation_on_one_core_mentions_workers_once(monkeypatch, recwarn):
    monkeypatch.setattr(dispatcher, "SLOW_S", 0)
    monkeypatch.setattr(dispatcher, "usable_cores", lambda: 2)
    evaluate(zeros, lambda: Opaque(sync(partial(Corridor, (2, 3)))), num_episodes=2)  # One round cannot be shared.
    assert not recwarn
    with Evaluator(partial(Corridor, (2, 3))) as alone:
        alone.evaluate(zeros), alone.evaluate(zeros)
    assert ["num_workers='auto'" in str(each.message) for each in recwarn] == [True]
