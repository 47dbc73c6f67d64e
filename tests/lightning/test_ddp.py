"""Two CPU ranks on loopback."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy

from rl_eval_callback import EvalError, RLEvalCallback, evaluate
from rl_eval_callback.lightning.ranks import Ranks
from tests.clocks import steady_clocks
from tests.fakes import SEED, Echo, mlp
from tests.forked import run_forked
from tests.processes import wait_until
from tests.training import Climber, Validated, callback, fit, trainer_with, weight_in


class Drifts(Climber):
    """The ranks disagree on the counter and on the normalizer. Each writes down what it saw."""

    def __init__(self):
        super().__init__({2: 3.0, 4: 1.0})
        torch.manual_seed(0)
        self.net, self.shift = mlp(3, 1).requires_grad_(False), 0.0

    def normalize(self, obs):
        return obs - self.shift

    def on_train_start(self):
        self.stride, self.shift = 3 + 4 * self.global_rank, 0.25 + self.global_rank

    def on_fit_end(self):
        evaluations = {each.prefix: each for each in self.trainer.callbacks if isinstance(each, RLEvalCallback)}
        seen = {
            "logged": self.trainer.logger.scores(),
            "visible": self.trainer.callback_metrics["eval/step"].item(),
            "steps": self.global_step,
            "returns": evaluations["swing"].result.returns.tolist(),
        }
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(seen))


class OnRanks(Echo):
    """Notes which rank plays which seed. Episode 1, which is rank 1's, fails at the given weights."""

    def __init__(self, *failing):
        super().__init__()
        self.failing = failing

    def reset(self, *, seed=None, options=None):
        self.episode = seed - SEED
        if torch.distributed.is_initialized():
            Path(f"played-{torch.distributed.get_rank()}-{self.episode}").touch()
        return super().reset(seed=seed)

    def step(self, action):
        if self.episode == 1 and action[0] in self.failing:
            raise ValueError("rank 1's simulator fell over")
        return super().step(action)


def train(strategy, background):
    shared = {"step_counter": "env_steps", "every_n_steps": 6, "background": background}
    fit(
        Drifts(),
        callback(lambda: OnRanks(1.0), **shared),
        callback("Pendulum-v1", prefix="swing", policy=lambda m: m.net, normalizer="normalize", num_episodes=5),
        ModelCheckpoint(".", "best", monitor="eval/avg_reward", mode="max"),
        EarlyStopping("eval/avg_reward", mode="max", patience=2 + 99 * background),
        strategy=strategy,
        devices=2,
        max_steps=10,
    )


@pytest.mark.parametrize(("strategy", "background"), [("ddp", False), ("ddp_spawn", False), ("ddp", True)])
def test_the_ranks_share_the_episodes_and_agree_with_one_process(strategy, background):
    run_forked(f"""
        from tests.lightning.test_ddp import train
        if __name__ == "__main__":
            train({strategy!r}, {background})
    """)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    logged = [[0, 0], [6, 3], [12, None], [18, 0], [24, 0], [30, 0]][: 6 if background else 5]
    assert (first.pop("logged"), second.pop("logged")) == (logged, [])
    module = Drifts()
    returns = evaluate(module.net, "Pendulum-v1", normalizer=lambda obs: obs - 0.25, num_episodes=5).returns.tolist()
    assert first == second == {"visible": logged[-1][0], "steps": 10 if background else 8, "returns": returns}
    assert weight_in("best.ckpt") == 2
    assert {path.name for path in Path().glob("played-*")} == (set() if background else {"played-0-0", "played-1-1"})


def test_an_error_on_one_rank_ends_all_of_them_with_that_error():
    script = """
        from pathlib import Path
        from rl_eval_callback import EvalError
        from tests.lightning.test_ddp import OnRanks
        from tests.training import Climber, callback, trainer_with

        trainer = trainer_with(callback(lambda: OnRanks(0.0)), strategy="ddp", devices=2, max_steps=3)
        try:
            trainer.fit(Climber())
        except EvalError as error:
            Path(f"error{trainer.global_rank}").write_text(str(error))
    """
    run_forked(script)
    for rank in range(2):
        assert "episode 1 (seed 1000001), step 1 raised ValueError: rank 1's" in Path(f"error{rank}").read_text()


class WithTests(Validated):
    def __init__(self):
        super().__init__()
        self.register_buffer("ballast", torch.arange(2_500_000.0))  # More than one value in the store can hold.

    def forward(self, obs):
        return self.actor(obs) * (self.ballast.diff() == 1).all()

    def test_dataloader(self):
        return range(1)

    def test_step(self, batch, batch_idx):
        pass


def fit_and_test():
    tasks = {"short": {}, "long": {"env_kwargs": {"length": 3}}}
    metrics = {"effort": lambda episode: episode["action"].sum() * 2}
    evaluation = callback(tasks=tasks, episode_metrics=metrics, during_validation=True, num_episodes=3)
    trainer = trainer_with(evaluation, strategy="ddp", devices=2, max_steps=4, val_check_interval=2)
    module = WithTests()
    trainer.fit(module)
    seen = {"logged": trainer.logger.scores(), "returns": evaluation.result.returns.tolist()}
    (tested,) = trainer.test(module, verbose=False)
    seen["tested"] = [tested[f"eval_test/{name}"] for name in ("avg_reward", "long/avg_reward", "metrics/effort")]
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))


def test_the_ranks_share_tasks_episode_metrics_validation_and_testing():
    run_forked("from tests.lightning.test_ddp import fit_and_test; fit_and_test()")
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert (first.pop("logged"), second.pop("logged")) == ([[2, 4], [4, 8]], [])
    assert first == second == {"returns": [4, 4, 4, 12, 12, 12], "tested": [8, 12, 16]}


class EndlessOnOneRank(OnRanks):
    """Once the other rank has had time to finish and wait, the job is sent SIGTERM."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def step(self, action):
        if action[0] == 2 and torch.distributed.get_rank() == self.rank:
            self.length = float("inf")
            time.sleep(0.01)
            if self.t == 50:
                os.kill(int(os.environ["FIRST_RANKS_PID"]), signal.SIGTERM)
        return super().step(action)


@pytest.mark.parametrize("playing", [0, 1])
def test_sigterm_ends_a_rank_that_waits_for_another(playing):
    run_forked(f"""
        import os
        from pathlib import Path
        from rl_eval_callback.lightning import ranks
        from tests.lightning.test_ddp import Climber, EndlessOnOneRank, callback, trainer_with

        ranks.PATIENCE_AFTER_SIGTERM_S = 0.5
        os.environ.setdefault("FIRST_RANKS_PID", str(os.getpid()))
        evaluation = callback(lambda: EndlessOnOneRank({playing}), every_n_steps=2, max_episode_steps=10**6)
        trainer = trainer_with(evaluation, strategy="ddp", devices=2, max_steps=9)
        try:
            trainer.fit(Climber())
        except SystemExit as error:
            Path(f"ended{{trainer.global_rank}}").write_text(f"{{type(error).__name__}} at {{trainer.global_step}}")
    """)
    assert [Path(f"ended{rank}").read_text() for rank in range(2)] == ["SIGTERMException at 2"] * 2


class Preempted(Climber):
    def on_train_batch_start(self, *_):
        if self.global_step == 2:
            if self.trainer.is_global_zero:  # Lightning passes it on.
                os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: self.trainer.received_sigterm)
            Path("signalled").touch()


class AwaitsTheSignal(Echo):
    def step(self, action):
        wait_until(Path("signalled").exists)
        return super().step(action)


def train_until_sigterm():
    steady_clocks(pytest.MonkeyPatch())
    evaluation = callback(AwaitsTheSignal, every_n_steps=2, background=True)
    saver = ModelCheckpoint(".", "best", monitor="eval/avg_reward", mode="max")
    trainer = trainer_with(evaluation, saver, strategy="ddp", devices=2, max_steps=9)
    with pytest.raises(SystemExit):
        trainer.fit(Preempted())
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(trainer.logger.scores()))


def test_sigterm_lets_the_ranks_finish_their_pending_evaluations():
    run_forked("""
        from tests.lightning.test_ddp import train_until_sigterm
        if __name__ == "__main__":
            train_until_sigterm()
    """)
    assert [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)] == [[[0, 0], [2, 2]], []]
    assert weight_in("best.ckpt") == 2


class Crashes(Climber):
    def on_train_batch_start(self, *_):
        raise ZeroDivisionError


def test_a_spawned_rank_that_fails_does_not_wait_for_its_workers():
    script = """
        from tests.lightning.test_ddp import Crashes, callback, fit
        if __name__ == "__main__":
            fit(Crashes(), callback(policy="actor", num_workers=1), strategy="ddp_spawn", devices=2, max_steps=3)
    """
    assert "ZeroDivisionError" in run_forked(script, succeeds=False).stderr


def test_a_sharded_strategy_is_refused_at_set_up():
    with pytest.raises(EvalError, match="FSDPStrategy is not supported"):
        callback().setup(SimpleNamespace(strategy=FSDPStrategy()), Climber(), "fit")


class CountsMessages(Climber):
    """Each rank notes after which batches it has talked to the other."""

    def on_fit_start(self):
        self.talked, exchange = set(), Ranks._exchange
        Ranks._exchange = lambda ranks: self.talked.add(self.global_step) or exchange(ranks)

    def on_fit_end(self):
        seen = {"talked": sorted(self.talked), "logged": self.trainer.logger.scores()}
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(seen))


def test_on_the_default_counter_the_ranks_do_not_talk_while_nothing_is_due():
    run_forked("""
        from tests.lightning.test_ddp import CountsMessages, callback, fit
        fit(CountsMessages(), callback(every_n_steps=150), strategy="ddp", devices=2, max_steps=400)
    """)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["logged"] == [[step, step] for step in (0, 150, 300, 400)]
    assert first["talked"] == second["talked"]
    assert len([step for step in first["talked"] if step > 200]) < 12
