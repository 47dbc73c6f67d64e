"""What `--plot` draws of records, with and without `--module`."""

from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback.cli import plots
from tests.commands import CLIMBER, command, write
from tests.fakes import Echo
from tests.records import write_fit
from tests.training import Climber, callback, fit

ECHO = [*CLIMBER, "--env", "tests.fakes.Echo"]


@pytest.fixture
def drawn(monkeypatch):
    def draw(*arguments):
        figures = []
        monkeypatch.setattr(plots, "save", lambda runs, _: figures.append(plots.figure_of(runs)))
        command(*arguments, "--plot", "curves.png")
        return figures[0]

    return draw


def points(axes):
    return [[(x, y) for x, y in line.get_xydata().tolist() if np.isfinite(y)] for line in axes.lines]


def train(folder, weight=0.0, steps=3, ckpt_path=None, env=Echo):
    """Keeps only the best checkpoint and the last."""
    saver = ModelCheckpoint(folder, "best", monitor="eval/avg_reward", mode="max", save_last=True)
    module = Climber()
    module.actor.weight.data += weight
    fit(module, callback(env, every_n_steps=1, policy="actor"), saver, max_steps=steps, ckpt_path=ckpt_path)


def test_the_mean_joins_runs_scored_at_different_steps_and_goes_on_dashed_when_one_has_ended(drawn):
    for seed, scores in enumerate([{0: 0.0, 10: 10.0, 20: 20.0}, {0: 2.0, 20: 42.0}, {0: 1.0, 5: 14.0}]):
        write_fit(f"ppo/{seed}", scores)
    figure = drawn("ppo")
    (axes,) = figure.axes
    assert points(axes)[3:] == [[(0, 1), (5, pytest.approx(31 / 3))], [(5, pytest.approx(31 / 3)), (10, 16), (20, 31)]]
    assert [line.get_linestyle() for line in axes.lines[3:]] == ["-", "--"]
    band = axes.collections[0].get_paths()[0].vertices
    assert band[band[:, 0] == 20, 1].max() == pytest.approx(31 + 12.706 * 11, abs=0.01)
    assert "dashed where only some runs" in figure.legends[0].get_title().get_text()


def test_runs_that_end_a_few_steps_apart_get_no_dashed_tail(drawn):
    for seed in range(3):
        write_fit(f"ppo/{seed}", {0: 0.0, 1000 + seed: 100.0 * seed})
    assert [[step for step, _ in line] for line in points(drawn("ppo").axes[0])[3:]] == [[0, 1000]]


def test_each_env_and_each_task_of_a_suite_has_a_panel(drawn):
    suite = {"avg_reward": 2.0, "a/avg_reward": 1.0, "a/avg_length": 1.0, "b/avg_reward": 3.0, "b/avg_length": 1.0}
    write_fit("suite", {1: suite}, task="tasks={'a': {}, 'b': {}}")
    write_fit("envs/0", {1: 5.0}, task="env='Hopper-v5', max_episode_steps=9")
    write_fit("envs/1", {1: 6.0}, task="env='Ant-v5'")
    panels = {axes.get_title(): points(axes) for path in ("suite", "envs") for axes in drawn(path).axes}
    assert panels == {
        title: [[(1, y)]] for title, y in {"All tasks": 2, "a": 1, "b": 3, "Hopper-v5": 5, "Ant-v5": 6}.items()
    }


def test_twelve_paths_get_twelve_colours_and_their_labels_as_text(drawn):
    labels = [f"_{index}$" for index in range(12)]
    for label in labels:
        write_fit(label, {0: 0.0, 1: 1.0})
    figure = drawn(*labels)
    assert len({line.get_color() for line in figure.axes[0].lines}) == 12
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [f"{label} (1 run)" for label in labels]


@pytest.mark.parametrize(("suffix", "mark"), [("png", b"\x89PNG"), ("pdf", b"/FontFile2"), ("svg", b"<svg")])
def test_each_format_is_written_whatever_the_label_and_a_pdf_embeds_truetype(suffix, mark):
    write_fit("run", {0: 0.0, 1: 1.0})
    command("run", "--labels", r"$\nosuchsign$", "--plot", f"out/curves.{suffix}")
    assert mark in Path(f"out/curves.{suffix}").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--policy", "actor", "--num-episodes", 2, "--skip-checks", "cap"]])
def test_with_a_module_the_whole_curves_are_drawn_although_few_checkpoints_were_kept(drawn, flags):
    train("ppo/0", 5.0)
    train("ppo/1")
    first, second, mean = points(drawn("ppo", *ECHO, *flags).axes[0])
    assert (first, second) == ([(0, 5), (1, 6), (2, 7), (3, 8)], [(0, 0), (1, 1), (2, 2), (3, 3)])
    assert mean == [(0, 2.5), (1, 3.5), (2, 4.5), (3, 5.5)]


@pytest.mark.parametrize("env", [lambda: Echo(), {"_target_": "tests.fakes.Echo"}])
def test_naming_an_env_that_the_checkpoint_could_not_name_by_itself_changes_nothing(drawn, env):
    train("run", steps=2, env=env)
    assert points(drawn("run", *ECHO).axes[0]) == [[(0, 0), (1, 1), (2, 2)]]


@pytest.mark.parametrize(("flags", "score"), [(["--seed", 7], 3), (["--env-kwargs", '{"value": 10}'], 30)])
def test_a_flag_that_changes_what_is_played_draws_the_checkpoints_and_says_so(drawn, flags, score):
    train("run")
    assert points(drawn("run", *ECHO, *flags).axes[0]) == [[(3, score)]]
    assert f"`{flags[0]}` changes what is played" in command("run", *ECHO, *flags, "--plot", "curves.png").err


def test_checkpoints_of_one_curve_in_two_folders_give_one_curve_and_a_run_without_a_record_its_own(drawn):
    train("ppo/first", steps=1)
    train("ppo/second", steps=2, ckpt_path="ppo/first/last.ckpt")
    write("old/a.ckpt", 7, 5)
    assert points(drawn("ppo", "old", *ECHO, "--labels", "A,B").axes[0]) == [[(0, 0), (1, 1), (2, 2)], [(5, 7)]]


@pytest.mark.filterwarnings("ignore:The held-out seeds give the same starts")
def test_with_a_module_the_table_has_the_best_and_the_held_out_scores_under_their_labels():
    for seed in range(2):
        write(f"ppo/{seed}/a.ckpt", 2)
    command("ppo", *ECHO, "--held-out", "--labels", "PPO", "--table", "scores.md")
    assert "| PPO | return | 2 | 2.000 [2.000, 2.000] | 2.000 [2.000, 2.000] |" in Path("scores.md").read_text()
