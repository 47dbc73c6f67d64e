"""The behaviour-cloning example, for real."""

import re

import pytest

from examples.behavior_cloning import TASKS, make_env
from tests.fakes import SEED
from tests.processes import ROOT, run_script
from tests.wandb_runs import OfflineRun

HELD_OUT_SEED = SEED + 10_000_000


def test_the_example_learns_logs_each_task_and_tests_its_best_checkpoint(not_logged_in):
    short = ["--demonstrations=10", "--steps=400", "--eval_every_n_steps=200", "--eval_num_episodes=2"]
    output = run_script((ROOT / "examples/behavior_cloning.py").read_text(), *short).stdout
    run = OfflineRun()
    rates, by_task = run.column("eval/success_rate"), [run.column(f"eval/{task}/success_rate") for task in TASKS]
    assert run.column("eval/step") == [0, 200, 400]
    assert rates == pytest.approx([sum(each) / 3 for each in zip(*by_task, strict=True)])
    assert (rates[0], max(run.column("eval/drawer-open/success_rate"))) == (0, 1)
    best_step = 200 * rates.index(max(rates))
    assert re.search(rf"Best eval/success_rate: {max(rates):.0%}, saved in \S+step={best_step}\.ckpt", output)
    assert (run.column("eval_test/step"), run.column("eval_test/drawer-open/success_rate")) == ([best_step], [1])
    assert f"On unseen starts: {run.column('eval_test/success_rate')[0]:.0%}" in output


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("task", TASKS)
def test_demonstrations_evaluations_and_the_test_share_no_start(task):
    env, seeds = make_env(task), [*range(100), *range(SEED, SEED + 20), *range(HELD_OUT_SEED, HELD_OUT_SEED + 20)]
    goals = [tuple(env.reset(seed=seed)[0][36:39]) for seed in seeds]
    assert len(set(goals)) == len(seeds)
    assert tuple(make_env(task).reset(seed=seeds[-1])[0][36:39]) == goals[-1]
