"""What real fits write to `evaluations.jsonl`, and the curves that are read from it."""

import errno
import math
import random
import uuid
from functools import partial
from pathlib import Path

import fsspec
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from fsspec.implementations.local import LocalFileOpener
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from rl_eval_callback.lightning.publisher import Scoreboard
from rl_eval_callback.reporting import record
from tests.commands import KEY, command, json_of
from tests.fakes import SEED, Corridor, Echo, zeros
from tests.forked import run_forked
from tests.processes import ROOT
from tests.records import curves, lines_in, records_here, write_fit
from tests.stored_normalizers import DATA, KINDS, pendulum
from tests.training import Climber, callback, diagonal, fit, trainer_with

pytestmark = pytest.mark.filterwarnings(
    "ignore:The held-out seeds give the same starts",
    "ignore:Checkpoint directory",
    "ignore:The dirpath has changed",
    "ignore:Be aware that when using",
)


class Examined(Climber):
    def test_step(self, batch, batch_idx):
        pass

    validation_step = test_step


def saver(folder="run"):
    """Keeps each scored step as `step=N.ckpt`."""
    return ModelCheckpoint(folder, "{step}", monitor="eval/avg_reward", mode="max", save_top_k=-1)


def train(folder="run", steps=4, scores=None, ckpt_path=None, **settings):
    evaluation = callback(**{"every_n_steps": 2, **settings})
    return fit(Climber(scores), evaluation, saver(folder), max_steps=steps, ckpt_path=ckpt_path)


def examine(ckpt_path, *callbacks, **options):
    trainer_with(callback(), *callbacks, **options).test(Examined(), [0], ckpt_path=ckpt_path, verbose=False)


@pytest.fixture
def bucket():
    yield (url := f"memory://{uuid.uuid4()}")
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("background", [False, True])
def test_each_score_is_one_line_with_its_episodes_and_pandas_reads_them(background):
    train(step_counter="env_steps", every_n_steps=6, background=background)
    table = pd.read_json("run/evaluations.jsonl", lines=True)
    assert table[["step", "global_step"]].values.tolist() == [[0, 0], [6, 2], [12, 4]]
    assert table[["version", "prefix", "stage"]].drop_duplicates().values.tolist() == [[1, "eval", "fit"]]
    assert [metrics["avg_reward"] for metrics in table["metrics"]] == [0, 2, 4]
    assert [(each["seed"], each["reward"]) for each in table["episodes"][1]] == [(SEED, 2), (SEED + 1, 2)]
    assert set(table["fit"]) == {torch.load("run/step=2.ckpt")["callbacks"][KEY]["fit"]}


@pytest.mark.parametrize(
    ("options", "folders"),
    [
        (lambda: {"logger": CSVLogger("logs"), "enable_checkpointing": True}, ["logs/lightning_logs/version_0"]),
        (lambda: {"logger": CSVLogger("logs")}, ["logs/lightning_logs/version_0"]),
        (lambda: {"logger": False, "enable_checkpointing": True, "default_root_dir": "root"}, ["root"]),
        (lambda: {"logger": False}, []),
        (lambda: {"logger": CSVLogger("logs"), "enable_checkpointing": True, "fast_dev_run": True}, []),
    ],
)
def test_without_a_dirpath_it_lies_in_the_log_folder_if_there_is_one(options, folders):
    fit(Climber(), callback(), max_steps=1, **options())
    assert records_here() == folders


def test_a_dirpath_is_heeded_even_where_lightning_would_have_chosen_it():
    fit(Climber(), callback(), ModelCheckpoint("checkpoints"), max_steps=1, logger=False)
    assert records_here() == ["checkpoints"]


def test_lightnings_own_folder_keeps_its_only_file_through_predict_validate_fit_and_test():
    trainer, module = trainer_with(callback(), ModelCheckpoint(), max_steps=1, logger=CSVLogger(".", "")), Examined()
    trainer.predict(module, [torch.ones(1)])
    trainer.validate(module, [0], verbose=False)
    trainer.fit(module)
    trainer.test(module, [0], ckpt_path="best", verbose=False)
    assert [path.suffix for path in Path("version_0/checkpoints").iterdir()] == [".ckpt"]
    assert [line["stage"] for line in lines_in("version_0")] == ["validate", "fit", "fit", "test"]
    assert curves(".") == {"./version_0": diagonal(0, 1)}


def test_a_fits_id_follows_no_seed_and_moves_no_generator():
    def after(make):
        seed_everything(0, verbose=False)
        return make(), (random.random(), np.random.rand(), torch.rand(()).item())

    (one, draws), (other, _) = after(Scoreboard), after(Scoreboard)
    assert (one.fit != other.fit, draws) == (True, after(tuple)[1])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("folder", ["all/first", "all/second"])
def test_a_resume_inherits_the_curve_up_to_its_checkpoint(folder, background):
    train("all/first", 6, {0: 1.0, 2: 2.0, 4: 99.0, 6: 99.0}, background=background)
    train(folder, 5, {4: 3.0, 5: 4.0}, ckpt_path="all/first/step=2.ckpt")
    assert curves("all") == {folder: [(0, 1), (2, 2), (4, 3), (5, 4)]}
    assert not command("all").err
    assert lines_in(folder)[-1]["resumed"] == [{"fit": lines_in("all/first")[0]["fit"], "step": 2}]


def test_a_fit_that_is_preempted_before_its_first_score_does_not_break_the_chain(monkeypatch):
    train("all/a", 2)
    with monkeypatch.context() as silenced:
        silenced.setattr(record, "append", lambda *_: None)
        train("all/b", 3, ckpt_path="all/a/step=2.ckpt")
    train("all/c", 4, ckpt_path="all/b/step=3.ckpt")
    assert curves("all") == {"all/c": diagonal(0, 2, 4)}


def test_a_counter_that_starts_again_at_a_resume_is_added_up():
    train(steps=4, step_counter="env_steps", every_n_steps=6)
    train(steps=8, step_counter="env_steps", every_n_steps=6, ckpt_path="run/step=4.ckpt")
    assert curves("run") == {"run": [(0, 0), (6, 2), (12, 4), (18, 6), (24, 8)]}
    assert "started again at a resume" in command("run").err


def test_seeds_that_start_from_one_checkpoint_are_runs_and_do_not_share_its_held_out_score():
    train("all/pretrained", 2)
    examine("all/pretrained/step=2.ckpt")
    for seed in range(3):
        train(f"all/{seed}", 4, {4: 10.0 + seed}, ckpt_path="all/pretrained/step=2.ckpt")
    assert curves("all") == {f"all/{seed}": [(0, 0), (2, 2), (4, 10 + seed)] for seed in range(3)}
    assert not curves("all", stage="test")
    assert "its curve starts at the resume" in command("all/0").err


def test_of_two_fits_in_a_folder_the_latest_counts_and_the_report_says_so():
    train(steps=6)
    train(steps=2, scores={0: 7.0, 2: 8.0})
    assert curves("run") == {"run": [(0, 7), (2, 8)]}
    assert "holds 2 separate fits, and only the latest counts" in command("run").err


def test_a_trainer_that_fits_on_carries_its_curve_on():
    trainer = train(steps=2)
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(trainer.lightning_module)
    assert curves("run") == {"run": diagonal(0, 2, 4)}


def test_each_callback_has_its_own_curve():
    fit(Climber(), callback(), callback(prefix="hard_test", env_kwargs={"value": 10}), saver(), max_steps=1)
    assert curves("run") == {"run": diagonal(0, 1)}
    assert curves("run", "--prefix", "hard_test") == {"run": [(0, 0), (1, 10)]}
    assert "choose another with `--prefix`" in command("run").err
    assert "'eval', 'hard_test'. Choose one" in command("run", "--prefix", "easy", status=2).err


def test_a_test_joins_the_record_of_its_checkpoint_wherever_its_own_trainer_logs():
    train("given")
    fit(Climber(), callback(), max_steps=3, logger=CSVLogger(".", "logs"), enable_checkpointing=True)
    for path in ("given/step=2.ckpt", next(Path("logs").rglob("*.ckpt"))):
        examine(path, logger=CSVLogger("elsewhere"))
    assert records_here() == ["given", "logs/version_0"]
    assert curves("given", "logs", stage="test") == {"given": [(2, 2)], "logs/version_0": [(3, 3)]}
    assert lines_in("given")[-1]["episodes"][0]["seed"] == SEED + 10_000_000


def test_a_test_of_the_weights_in_memory_counts_only_if_the_fit_left_them():
    trainer = fit(module := Examined(), callback(), saver(), max_steps=3)
    trainer.test(module, [0], verbose=False)
    module.actor.weight.data += 50
    trainer.test(module, [0], verbose=False)
    assert curves("run", stage="test") == {"run": [(3, 3)]}
    assert "1 of the held-out scores belong to no fit" in command("run").err


@pytest.mark.parametrize("number", [1, 2])
def test_a_checkpoint_from_before_the_record_is_resumed_and_tested(number):
    path, evaluation = DATA / f"format-{number}-env.ckpt", partial(callback, pendulum, policy="net", normalizer="norm")
    module = type("Module", (KINDS["env"],), {"test_step": lambda self, batch, batch_idx: None})
    fit(module(), evaluation(), saver(), ckpt_path=path, max_steps=4)
    trainer_with(evaluation(), saver()).test(module(), [0], ckpt_path=path, verbose=False)
    resumed, tested = lines_in("run")
    assert (resumed["step"], resumed["resumed"], tested["stage"], tested["fit"]) == (4, [], "test", None)
    assert not (DATA / "evaluations.jsonl").exists()


def test_under_ddp_each_score_is_written_once_with_the_episodes_of_all_ranks():
    run_forked("""
        from tests.reporting.test_record import Examined, callback, fit, saver
        trainer = fit(Examined(), callback(every_n_steps=2), saver(), max_steps=4, strategy="ddp", devices=2)
        trainer.test(trainer.lightning_module, [0, 1], ckpt_path="best", verbose=False)
    """)
    found = [(line["stage"], line["step"], len(line["episodes"])) for line in lines_in("run")]
    assert found == [("fit", 0, 2), ("fit", 2, 2), ("fit", 4, 2), ("test", 4, 2)]
    assert len({line["fit"] for line in lines_in("run")}) == 1


def test_a_remote_folder_is_written_resumed_tested_and_reported(bucket):
    train(f"{bucket}/run", 2)
    train(f"{bucket}/run", 4, ckpt_path=f"{bucket}/run/step=2.ckpt")
    examine(f"{bucket}/run/step=4.ckpt")
    assert curves(bucket) == {f"{bucket}/run": diagonal(0, 2, 4)}
    assert curves(bucket, stage="test") == {f"{bucket}/run": [(4, 4)]}
    assert not list(Path().iterdir())


def test_a_store_that_overwrites_when_asked_to_append_loses_no_line(bucket, monkeypatch):
    memory = type(fsspec.filesystem("memory"))
    plain = memory._open

    def overwriting(self, path, mode="rb", **options):
        return plain(self, path, mode.replace("a", "w"), **options)

    monkeypatch.setattr(memory, "_open", overwriting)
    monkeypatch.setattr(record, "_CANNOT_APPEND", {"memory"})
    write_fit(bucket, {1: 1.0, 2: 2.0, 3: 3.0})
    assert curves(bucket) == {bucket: diagonal(1, 2, 3)}


def test_a_disk_that_fills_in_mid_line_costs_one_warning_and_the_next_line_is_whole(monkeypatch):
    def write(file, data):
        if b'"step":2,' in data or b'"step":4,' in data:
            file.f.write(data[:100] * (b'"step":2,' in data))
            raise OSError(errno.ENOSPC, "No space left on device")
        return file.f.write(data)

    monkeypatch.setattr(LocalFileOpener, "write", write)
    monkeypatch.setattr(LocalFileOpener, "__enter__", lambda file: file)
    monkeypatch.setattr(LocalFileOpener, "__exit__", lambda file, *_: file.f.close())
    with pytest.warns(UserWarning, match="step 2 could not be added.*No space left") as caught:
        assert train(steps=6).logger.scores() == diagonal(0, 2, 4, 6)
    assert sum("could not be added" in str(each.message) for each in caught) == 1
    assert curves("run") == {"run": diagonal(0, 6)}
    assert "Line 2 of run/evaluations.jsonl is passed over, since it was cut short" in command("run").err


def test_values_that_json_lacks_are_written_as_null():
    env = partial(Corridor, (1, 2), lambda t, length: {"gap": math.inf if length == 1 else np.float32(3)})
    fit(Climber(), callback(env, policy=lambda _: zeros, info_keys=["gap"]), saver(), max_steps=1)
    write_fit("diverged", {1: np.float64(2), 2: math.nan, 3: -math.inf})
    assert [each["info"].get("gap") for each in lines_in("run")[0]["episodes"]] == [None, 3]
    assert [line["metrics"]["avg_reward"] for line in lines_in("diverged")] == [2, None, None]


def make_pendulum(g):
    return gym.make("Pendulum-v1", g=g, max_episode_steps=1)


class Factory:
    def make(self):
        return Echo()


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (lambda: Echo(), Factory().make, True),
        (Echo(), Echo(), True),
        (partial(Echo, 2.0), partial(Echo, 2.0), True),
        (partial(Echo, 2.0), partial(Echo, value=3.0), False),
        (lambda: Echo(), lambda: make_pendulum(1.0), False),
        (lambda: make_pendulum(1.0), lambda: make_pendulum(1.0), True),
        (lambda: make_pendulum(1.0), lambda: make_pendulum(2.0), False),
    ],
)
def test_a_task_is_told_by_what_was_built_and_not_by_where_its_factory_lives(one, other, is_same):
    for folder, env in (("a", one), ("b", other)):
        fit(Climber(), callback(env, policy=lambda _: lambda obs: 0 * obs[:, :1]), saver(folder), max_steps=1)
    assert (lines_in("a")[0]["task"] == lines_in("b")[0]["task"]) == is_same


def test_a_record_of_version_1_gives_the_same_report_as_ever():
    """An abandoned fit; then one of 6 steps, resumed from step 4, and tested at its best; beside a second callback."""
    path = ROOT / "tests/data/record-1.jsonl"
    assert list(curves(path).values()) == [[(0, 1), (2, 9), (4, 3), (6, 4), (8, 5)]]
    assert list(curves(path, "--prefix", "hard").values()) == [[(0, 10), (4, 30), (8, 50)]]
    summaries = {line["score"]: line["mean"] for line in json_of(path) if "mean" in line}
    assert summaries == {"final": 5, "best": 9, "held_out": 9}
