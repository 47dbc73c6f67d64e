"""`rl-eval` over several runs: a best for each, held-out scores, and summaries over runs."""

from pathlib import Path

import numpy as np
import pytest

from rl_eval_callback.cli import plots
from rl_eval_callback.cli.ranking import RETURN, Metric
from rl_eval_callback.cli.summaries import Summary, compare, interval_over_runs
from rl_eval_callback.reporting import dashboard
from tests.commands import CLIMBER, command, json_of, train, write
from tests.fakes import SEED, Echo
from tests.training import callback

pytestmark = pytest.mark.filterwarnings("ignore:The held-out seeds give the same starts")  # As `Echo`'s do.

HERE = "tests.cli.test_cli_runs"
ECHO = [*CLIMBER, "--env", "tests.fakes.Echo", "--num-episodes", 2]
FUSSY = [*CLIMBER, "--env", f"{HERE}.Fussy"]


class Fussy(Echo):
    """Pays the action, which is also its cost, but succeeds only for 2. On held-out seeds it pays 100 less."""

    def step(self, action):
        observation, reward, *ends, _ = super().step(action)
        is_held_out = self.np_random_seed >= SEED + 10_000_000
        return observation, reward - 100 * is_held_out, *ends, {"success": reward == 2, "cost": reward}


def write_runs(group, *runs):
    for seed, weights in enumerate(runs):
        for step, weight in enumerate(weights, 1):
            write(f"{group}/{seed}/step={step}.ckpt", weight, step)


def best_of(lines):
    return [line["checkpoint"] for line in lines if line.get("verdict") == "best"]


@pytest.fixture
def panels(monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "save", lambda runs, _: drawn.extend(plots.figure_of(runs).axes))
    return drawn


def test_each_folder_is_a_run_with_its_own_best():
    write_runs("ppo", [1, 3, 2], [20, 10])
    found = json_of("ppo", *ECHO)
    assert [(line["run"], line["verdict"]) for line in found] == [
        *(("ppo/0", "worse"), ("ppo/0", "best"), ("ppo/0", "worse")),
        *(("ppo/1", "best"), ("ppo/1", "worse")),
    ]


def test_tasks_in_one_folder_are_not_ranked_against_each_other(panels):
    for name, weight, value in (("a", 1, 1), ("b", 2, 1), ("c", 2, 50), ("d", 1, 50)):
        write(f"saved/{name}.ckpt", weight, ord(name), hyper_parameters={"eval_env_kwargs": {"value": value}})
    assert best_of(json_of("saved", *ECHO)) == ["saved/b.ckpt", "saved/c.ckpt"]
    table = command("saved", *ECHO, "--plot", "curve.png").out
    assert "task 2: env='tests.fakes.Echo', env_kwargs={'value': 50}" in table
    assert [list(axes.lines[0].get_ydata()) for axes in panels] == [[1, 2], [100, 50]]


@pytest.mark.parametrize(
    ("saving", "flags", "best"),
    [
        ({}, [], 3),
        ({}, ["--metric", "eval/success_rate"], 2),
        ({}, ["--metric", "metrics/cost", "--mode", "min"], 1),
        ({"monitor": "train/weight", "every_n_train_steps": 1}, [], 3),
        ({"monitor": "eval/success_rate", "mode": "max"}, [], 2),
        ({"monitor": "eval/success_rate", "mode": "max"}, ["--metric", "avg_reward"], 3),
        ({"monitor": "eval/success_rate", "mode": "max", "save_weights_only": True}, [], 2),
        ({"monitor": "eval/metrics/cost", "mode": "min"}, [], 0),
    ],
)
def test_the_flag_ranks_or_else_the_monitor_or_else_the_return(saving, flags, best):
    train(callback(Fussy, every_n_steps=1, info_keys=["cost"]), steps=3, **saving)
    found = json_of("saved", *FUSSY, *flags)
    assert best_of(found) == [f"saved/step={best}.ckpt"]
    assert {line["verdict"] for line in found} == {"best", "worse"}


def test_a_metric_that_is_not_there_is_named():
    write_runs("ppo", [1])
    assert "Did you mean 'success_rate'" in command("ppo", *ECHO, "--metric", "sucess_rate", status=2).err
    assert "no 'success_rate'" in command("ppo", *ECHO, "--metric", "success_rate", status=1).err


@pytest.mark.parametrize(
    ("metric", "best"), [("avg_reward", 3), ("down/avg_reward", 1), ("min_task_reward", 1), ("iqm_reward", 3)]
)
def test_episodes_are_paired_by_task_and_seed(metric, best):
    """Paired by seed alone, the gaps of one task would be measured against the other's returns."""
    tasks = {"up": {"env_kwargs": {"value": 100}}, "down": {"env_kwargs": {"value": -1}}}
    train(callback(tasks=tasks, num_episodes=4), steps=3)
    found = json_of("saved", *CLIMBER, "--env", "tests.fakes.Echo", "--metric", metric)
    assert [line["verdict"] for line in found] == ["best" if step == best else "worse" for step in (1, 2, 3)]


def test_each_runs_best_is_scored_again_and_each_path_is_summarized_over_its_runs():
    write_runs("new", [0, 3], [4, 0], [5], [12])
    write_runs("old", [1], [3], [8])
    *checkpoints, new, old, comparison = json_of("new", "old", *FUSSY, "--num-episodes", 2, "--held-out")
    held_out = [line["held_out"]["avg_reward"] if "held_out" in line else None for line in checkpoints]
    assert held_out == [None, -97, -96, None, -95, -88, -99, -97, -92]
    assert [new[key] for key in ("group", "runs", "mean", "iqm", "too_few_runs")] == ["new", 4, -94, -95.5, True]
    # The deviation is 4.082 and Student's quantile 3.182. The long tail stretches the upper end.
    assert new["ci_low"] == pytest.approx(-94 - 3.182 * 4.082 / 2, abs=0.01)
    assert new["ci_high"] > -94 + 3.182 * 4.082 / 2
    assert (old["runs"], old["mean"]) == (3, -96)
    # Of the 12 pairs, 8 are won and one is tied.
    assert (comparison["first"], comparison["probability_of_improvement"]) == ("new", pytest.approx(8.5 / 12))
    assert (comparison["verdict"], comparison["too_few_runs"]) == ("tied", True)


@pytest.mark.parametrize(("runs", "reading"), [(3, "too few runs to tell"), (4, "more than chance (p = 0.029)")])
def test_a_clean_sweep_tells_only_from_four_runs_each(runs, reading):
    write_runs("new", *[[2]] * runs)
    write_runs("old", *[[1]] * runs)
    table = command("new", "old", *ECHO, "--held-out").out
    assert "A run of new beats one of old with probability 1.00." in table
    assert reading in table
    assert "too few to rely on an interval" in table


def test_runs_on_different_tasks_are_not_summarized_together():
    for seed in range(2):
        write(f"ppo/{seed}/a.ckpt", hyper_parameters={"eval_env_kwargs": {"value": seed}})
    assert "No path holds several runs of one task" in command("ppo", *ECHO, "--held-out").out


def test_the_plot_has_a_curve_for_each_run_and_a_band_where_all_have_got(panels):
    write_runs("ppo", [1, 2, 3])
    write("ppo/1/a.ckpt", 3, step=1)
    write("ppo/1/b.ckpt", 9, step=4)
    write_runs("alone", [7, 8])
    command("ppo", "alone", *ECHO, "--plot", "curve.png")
    curves = [(list(line.get_xdata()), list(line.get_ydata())) for line in panels[0].lines]
    assert curves == [([1, 2, 3], [1, 2, 3]), ([1, 4], [3, 9]), ([1, 2, 3], [2, 3.5, 5]), ([1, 2], [7, 8])]
    band = panels[0].collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(5 + 12.706 * 2, abs=0.01)
    assert panels[0].get_ylim()[1] < 10


def test_a_figure_format_that_does_not_exist_is_refused_before_scoring():
    write_runs("ppo", [1])
    assert ".png" in command("ppo", *ECHO, "--plot", "curve.mp4", status=2).err


def test_films_of_different_runs_do_not_overwrite_each_other():
    write_runs("ppo", [1], [2])
    flags = ["--env", "Pendulum-v1", "--policy", "act", "--max-episode-steps", 1, "--num-episodes", 1, "--film", 7]
    command("ppo", "--module", "tests.cli.test_cli_settings.Swings", *flags)
    assert sorted(map(str, Path().rglob("*.mp4"))) == ["0/step=1-seed=7.mp4", "1/step=1-seed=7.mp4"]


@pytest.mark.parametrize(
    ("draw", "mean", "runs", "least"),
    [
        (lambda rng, shape: rng.normal(size=shape), 0, 3, 0.94),
        (lambda rng, shape: rng.normal(size=shape), 0, 10, 0.94),
        (lambda rng, shape: rng.exponential(size=shape), 1, 5, 0.90),
        (lambda rng, shape: rng.normal(rng.random(shape) < 0.7, 0.05), 0.7, 10, 0.93),  # Three seeds in ten fail.
    ],
)
def test_the_interval_over_runs_covers_the_true_mean(draw, mean, runs, least):
    intervals = np.array([interval_over_runs(each, RETURN) for each in draw(np.random.default_rng(0), (2000, runs))])
    assert least <= np.mean((intervals[:, 0] <= mean) & (mean <= intervals[:, 1])) <= 0.99


def test_where_lower_is_better_so_is_the_path_with_lower_scores():
    low, high = (Summary("", "", Metric("metrics/cost", "min"), scores) for scores in ([1, 2, 3, 4], [5, 6, 7, 8]))
    comparison = compare(low, high)
    assert (comparison.probability, comparison.p_value, comparison.verdict) == (1, pytest.approx(2 / 70), "better")


@pytest.mark.parametrize(("key", "grouping"), [(None, "group"), ("algorithm", "algorithm")])
def test_the_dashboard_draws_a_band_over_each_groups_runs(key, grouping):
    section = dashboard.workspace("team", "project", group_by=key).sections[0]
    for config in (panel._to_model().config for panel in section.panels):
        assert (config.aggregate, config.group_agg, config.group_area) == (True, "mean", "minmax")
        assert config.group_by.removesuffix(".value").removeprefix("run:") == grouping
