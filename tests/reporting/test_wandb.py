"""Real offline W&B runs, read back."""

import json
import re
import socket
from functools import partial

import pytest
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from rl_eval_callback.reporting import dashboard
from rl_eval_callback.results import METRIC_NAMES
from tests.fakes import SEED, Corridor, Echo, zeros
from tests.rollout.test_video import Filmed
from tests.training import Climber, callback, fit
from tests.wandb_runs import OfflineRun


def logged_run(module, evaluation, steps, *others, ckpt_path=None, **logger):
    try:
        options = {"max_steps": steps, "logger": WandbLogger(**logger), "log_every_n_steps": 1}
        fit(module, evaluation, *others, ckpt_path=ckpt_path, **options)
    finally:
        wandb.finish()
        wandb.teardown()  # Also ends its service, which keeps the working folder it started in.
    return OfflineRun()


def test_scores_settings_and_the_best_are_read_back():
    run = logged_run(Climber({2: 9.0, 4: 5.0}, seed=3), callback(every_n_steps=2), 4)
    scores = [
        (row["trainer/global_step"], row["eval/step"], row["eval/avg_reward"]) for row in run.rows if "eval/step" in row
    ]
    assert scores == [(0, 0, 0), (1, 2, 9), (3, 4, 5)]
    assert (run.summary["eval/best_avg_reward"], run.summary["eval/best_step"]) == (9, 2)
    assert (run.config["seed"], run.config["eval_seed"]) == (3, SEED)
    assert {run.axes[f"eval/{name}"] for name in ("avg_reward", "returns", "episodes", "step")} == {
        "trainer/global_step"
    }


class Trades(Echo):
    def step(self, action):
        return *super().step(action)[:4], {"profit": [5.0, 9.0, 2.0, 4.0, 6.0][int(action[0])]}


@pytest.mark.parametrize(("mode", "best"), [("max", (9, 1)), ("min", (2, 2))])
def test_the_summary_has_the_best_of_the_monitored_metric_also_from_before_a_resume(mode, best):
    def callbacks():
        saver = ModelCheckpoint("saved", monitor="eval/metrics/profit", mode=mode, save_last=True)
        return callback(Trades, every_n_steps=1, info_keys=["profit"]), saver

    fit(Climber(), *callbacks(), max_steps=2)
    evaluation, saver = callbacks()
    summary = logged_run(Climber(), evaluation, 4, saver, ckpt_path="saved/last.ckpt").summary
    assert (summary["eval/best_metrics/profit"], summary["eval/best_metrics/profit_step"]) == best
    assert saver.best_model_score == best[0]


@pytest.mark.parametrize(
    ("own_init", "background", "prefix"), [(True, False, ""), (False, True, ""), (False, False, "run")]
)
def test_every_key_is_plotted_against_the_step_counter(own_init, background, prefix):
    if own_init:
        wandb.init(project="own")  # Without a name, old W&B asks GitPython, which refuses an old git.
    run = logged_run(
        Climber(), callback(every_n_steps=6, step_counter="env_steps", background=background), 4, prefix=prefix
    )
    stem = f"{prefix}-eval/".lstrip("-")
    keys = {key.partition(".")[0] for row in run.rows for key in row if key.startswith(stem)} - {f"{stem}step"}
    assert len(keys) > 10
    assert {run.axes[key] for key in keys} == {f"{stem}step"}
    assert [(row[f"{stem}step"], row[f"{stem}avg_reward"]) for row in run.rows if f"{stem}avg_reward" in row] == [
        (0, 0),
        (6, 2),
        (12, 4),
    ]


def test_each_evaluation_gets_a_histogram_and_the_first_and_the_last_a_bounded_table():
    env = partial(Corridor, (1, 2, 2, 5), lambda t, length: {"success": length == 5})
    run = logged_run(Climber(), callback(env, policy=lambda _: zeros, num_episodes=400, every_n_steps=1), 3)
    assert [[count for count in counts if count] for counts in run.column("eval/returns.values")] == [
        [100, 200, 100]
    ] * 4
    _, last = (json.loads((run.files / path).read_text()) for path in run.column("eval/episodes.path"))
    assert last["columns"] == ["seed", "return", "length", "success", "ended"]
    assert (len(last["data"]), last["data"][0], last["data"][-1][1:]) == (
        200,
        [SEED, 1, 1, False, "terminated"],
        [5, 5, True, "terminated"],
    )


def test_videos_go_to_wandb():
    run = logged_run(Climber(), callback(Filmed, policy=lambda _: zeros, num_episodes=4, num_videos=2), 1)
    videos = run.column("eval/videos.videos")[0]
    assert [video["caption"].split(":")[0] for video in videos] == [f"seed {SEED + 1}", f"seed {SEED + 2}"]
    assert all((run.files / video["path"]).stat().st_size > 0 for video in videos)


def test_a_suite_gets_a_table_by_task_films_of_its_worst_tasks_and_its_best_success():
    class Won(Filmed):
        def step(self, action):
            return *super().step(action)[:4], {"success": self.length < 5}

    tasks = {name: {"env_kwargs": {"lengths": each}} for name, each in (("a", (2, 3)), ("b", (6, 7)), ("c", (4, 9)))}
    run = logged_run(Climber(), callback(Won, policy=lambda _: zeros, tasks=tasks, seed=0, num_videos=2), 1)
    table = json.loads((run.files / run.column("eval/tasks.path")[-1]).read_text())
    assert table["columns"] == ["task", "avg_reward", "avg_length", "success_rate", "success_once"]
    assert table["data"] == [["b", 6.5, 6.5, 0, 0], ["c", 6.5, 6.5, 0.5, 0.5], ["a", 2.5, 2.5, 1, 1]]
    assert [each["caption"].split(":")[0] for each in run.column("eval/videos.videos")[0]] == ["b, seed 0", "c, seed 1"]
    assert (run.summary["eval/best_success_rate"], run.summary["eval/c/success_rate"]) == (0.5, 0.5)


def test_the_dashboard_shows_only_keys_that_we_log(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it reached for the network"))
    spec = dashboard.workspace("team", "project", "held_out")._to_model().spec.model_dump_json()
    shown = set(re.findall(r"held_out/(\w+)", spec))
    assert shown <= METRIC_NAMES | {"step", "failed", "videos", "episodes", "tasks"}
    assert shown >= {
        "avg_reward",
        "avg_reward_ci_low",
        "success_rate",
        "avg_length",
        "videos",
        "episodes",
        "duration_s",
    }


def test_the_dashboard_command_asks_for_the_entity(capsys):
    with pytest.raises(SystemExit):
        dashboard.main(["project"])
    assert "as ENTITY/PROJECT" in capsys.readouterr().err
