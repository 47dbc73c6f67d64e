"""`rl-eval` without `--module`, on records whose scores are known."""

import csv
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from rl_eval_callback.cli import main
from rl_eval_callback.reporting.record import Monitored
from rl_eval_callback.support.statistics import rank_test
from tests.commands import command, json_of, write
from tests.processes import run_script
from tests.records import curves, write_fit


@pytest.fixture
def two_paths():
    """Each run of `ppo` peaks at step 10 and is tested there. Those of `sac` only rise, and are not tested."""
    for seed in range(3):
        write_fit(f"ppo/{seed}", {0: 0.0, 10: 20.0 + seed, 20: 1.0 + seed})
        write_fit(f"ppo/{seed}", {10: 11.0 + 2 * seed}, stage="test")
        write_fit(f"sac/{seed}", {0: 0.0, 10: 1.0, 20: 3.0 + seed})


def means(*arguments, **options):
    return {(line["group"], line["score"]): line["mean"] for line in json_of(*arguments, **options) if "mean" in line}


def test_each_path_gets_its_final_best_and_held_out_score_and_is_compared(two_paths):
    expected = {("ppo", "final"): 2, ("ppo", "best"): 21, ("ppo", "held_out"): 13}
    assert means("ppo", "sac/") == expected | {("sac", "final"): 4, ("sac", "best"): 4}
    compared = {line["score"]: line["probability_of_improvement"] for line in json_of("ppo", "sac") if "first" in line}
    assert compared == {"final": pytest.approx(0.5 / 9), "best": 1}  # Of the 9 final pairs, one is tied.


def test_the_text_has_each_curve_in_short_the_summaries_and_a_word_on_the_best(two_paths):
    text = command("ppo", "sac").out
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "3 20 0.00 0.00 21.00 21.00 2.00 21.00 10 13.00 10 ppo/1" in rows
    assert "final return 3 2.00 -0.48 to 4.48 2.00 ppo" in rows  # Student's quantile is 4.303, and the deviation 1.
    assert "A best score is optimistic" in text
    assert "By the best score, a run of ppo beats one of sac with probability 1.00." in text


def test_the_report_imports_neither_torch_nor_lightning(two_paths):
    script = """
        import sys
        from rl_eval_callback.cli import main
        main(["ppo", "sac", "--plot", "curves.pdf", "--table", "scores.tex"])
        print({"torch", "lightning", "gymnasium", "scipy.stats"} & sys.modules.keys())
    """
    assert run_script(script).stdout.endswith("set()\n")


@pytest.mark.parametrize(
    ("monitored", "flags", "best"),
    [
        (None, [], 30),
        (Monitored("metrics/cost", "min"), [], 1),
        (Monitored("avg_reward", "min"), [], 30),
        (Monitored("metrics/cost", "min"), ["--metric", "avg_reward"], 30),
        (None, ["--metric", "eval/metrics/cost"], 7),
        (None, ["--metric", "avg_reward", "--mode", "min"], 10),
    ],
)
def test_the_flag_ranks_or_else_the_monitor_or_else_the_return(monitored, flags, best):
    scores = {1: {"avg_reward": 10.0}, 2: {"avg_reward": 30.0, "metrics/cost": 7.0}}
    write_fit("run", scores | {3: {"avg_reward": 20.0, "metrics/cost": 1.0}}, monitored=monitored)
    assert means("run", *flags)["run", "best"] == best


def test_a_run_whose_env_never_spoke_of_success_counts_as_failing():
    write_fit("ppo/0", {1: {"avg_reward": 1.0, "success_rate": 0.5}})
    write_fit("ppo/1", {1: 1.0})
    assert means("ppo", "--metric", "success_rate")["ppo", "final"] == 0.25


def test_a_run_without_the_metric_is_named():
    write_fit("ppo/0", {1: {"avg_reward": 1.0, "metrics/cost": 5.0}})
    write_fit("ppo/1", {1: 1.0})
    assert "ppo/1 is left out" in command("ppo", "--metric", "metrics/cost", status=1).err
    assert "Did you mean 'metrics/cost'" in command("ppo/0", "--metric", "metrics/costs", status=2).err


def test_runs_that_ended_early_or_diverged_are_pointed_out():
    for seed, scores in enumerate([{0: 1.0, 100: 4.0}, {0: 1.0, 40: 2.0}, {0: 9.0, 99: math.nan}]):
        write_fit(f"ppo/{seed}", scores)
    assert means("ppo") == {("ppo", "final"): 3, ("ppo", "best"): 5}
    text = command("ppo", "--plot", "curves.svg").out
    assert "ended between steps 40 and 100" in text
    assert "1 of the runs of ppo ended without a finite score" in text


def test_the_test_of_the_best_weights_counts_or_else_the_latest():
    for folder, steps in (("a", (3, 2, 1)), ("b", (3, 1))):
        write_fit(folder, {1: 1.0, 2: 9.0, 3: 3.0})
        write_fit(folder, {step: 10.0 * step for step in steps}, stage="test")
    assert curves("a", "b", stage="test") == {"a": [(2, 20)], "b": [(1, 10)]}


def test_tasks_are_kept_apart_and_fine_tuning_inherits_no_score_of_another():
    write_fit("all/pretrained", {0: 500.0, 5: 500.0}, "first", task="env='B'")
    write_fit("all/tuned", {6: 1.0}, resumed=[("first", 5)])
    write_fit("all/other", {6: 70.0}, task="env='C'")
    found = [(line["task"], line["mean"]) for line in json_of("all") if line.get("score") == "best"]
    assert found == [("env='C'", 70), ("env='A'", 1)]
    assert "Scores on another task" in command("all").err


def test_a_copied_run_counts_once():
    write_fit("ppo/0", {1: 1.0, 2: 2.0})
    shutil.copytree("ppo/0", "ppo/backup")
    assert curves("ppo", "ppo/0") == {"ppo/0": [(1, 1), (2, 2)]}
    assert "that run counts once" in command("ppo").err


def test_a_folder_may_have_an_odd_name_or_be_a_link():
    write_fit("sweep/lr=[1e-3]*", {1: 1.0})
    os.symlink("sweep", "link")
    assert curves("sweep/lr=[1e-3]*") == {"sweep/lr=[1e-3]*": [(1, 1)]}
    assert curves("link") == {"link/lr=[1e-3]*": [(1, 1)]}


def test_runs_that_are_linked_into_a_folder_count_and_a_link_back_adds_none():
    for folder in ("ppo/own", "scratch/linked", "sac/0"):
        write_fit(folder, {1: 1.0})
    for link, target in (("ppo/linked", "../scratch/linked"), ("ppo/latest", "own"), ("ppo/own/project", "../..")):
        os.symlink(target, link)
    assert list(curves("ppo")) == ["ppo/linked", "ppo/own"]
    assert not command("ppo").err


def test_a_record_that_pandas_has_saved_again_is_read():
    write_fit("run", {1: 1.0, 2: 2.0})
    table = pd.read_json("run/evaluations.jsonl", lines=True).astype({"step": float})
    table.to_json("run/evaluations.jsonl", orient="records", lines=True)
    assert curves("run") == {"run": [(1, 1), (2, 2)]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b'{"step": 1, "reward": 2}\n', "line 1 is JSON that RLEvalCallback did not write"),
        (b'{"version": 7, "step": 1}\n', "did not write"),
        (b"[1, 2]\n", "did not write"),
        (b"step,reward\n1,2\n", "is not JSON"),
        (b"\xff\x00\x80", "is not JSON"),
        (b'{"version": 2, "fit": "a", "scores": []}\n', "has version 2, and this release reads up to 1. Upgrade"),
    ],
)
def test_somebody_elses_file_is_named_and_the_other_runs_are_reported(content, message):
    write_fit("ppo/0", {1: 1.0})
    Path("ppo/1").mkdir()
    Path("ppo/1/evaluations.jsonl").write_bytes(content)
    error = command("ppo/1", status=2).err
    assert ("ppo/1/evaluations.jsonl" in error, message in error) == (True, True)
    assert curves("ppo", status=1) == {"ppo/0": [(1, 1)]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        (["empty"], "holds no record of evaluations, evaluations.jsonl. RLEvalCallback writes it"),
        (["old"], "name their LightningModule with `--module`"),
        (["old/a.ckpt"], "is a checkpoint"),
        (["run/checkpoints"], "The folder above it has one"),
        (["run", "--held-out"], "`--held-out` is for scoring checkpoints, so it needs `--module`"),
        (["run", "--num-episodes", "5"], "`--num-episodes` is for scoring"),
        (["run", "--table", "scores.xlsx"], ".csv, .md or .tex"),
        (["run", "--table", "old/a.ckpt/scores.csv"], "could not be written"),
        (["run", "--labels", "a,b"], "has 2 names for 1 paths"),
        (["run", "old", "--labels", "a,a"], "a different name for each"),
    ],
)
def test_bad_arguments_get_their_cause(arguments, message):
    Path("empty").mkdir()
    write_fit("run", {1: 1.0})
    for path in ("old/a.ckpt", "run/checkpoints/a.ckpt"):
        write(path)
    assert message in command(*arguments, status=2).err


@pytest.mark.parametrize("tasks", ['{"moon": {}', '"moon": {}}', "moon: {env_kwargs: {g: 1}}", "['moon']"])
def test_broken_json_for_tasks_gets_the_parsers_message(tasks, capsys):
    with pytest.raises(SystemExit):
        main(["run", "--module", "tests.training.Climber", "--tasks", tasks])
    assert "line 1 column" in capsys.readouterr().err


def test_the_csv_has_every_digit_and_no_name_that_a_spreadsheet_would_run(two_paths):
    write_fit("one", {1: -1 / 3})
    command("ppo", "sac", "one", "--labels", '=SUM(1),"a, b",-x', "--table", "out/scores.csv")
    with open("out/scores.csv", newline="") as file:
        rows = {(row["path"], row["score"]): row for row in csv.DictReader(file)}
    assert {path for path, _ in rows} == {"'=SUM(1)", "a, b", "'-x"}
    assert float(rows["'=SUM(1)", "held_out"]["ci_high"]) == pytest.approx(13 + 4.302653 * 2 / 3**0.5)
    assert [rows["'-x", "final"][key] for key in ("runs", "mean", "ci_low")] == ["1", repr(-1 / 3), ""]


@pytest.mark.parametrize("name", ["a|b", "a_b%", "*a* _b_ `c` ~~d~~", "<b>[a](b)&amp;\\"])
def test_markdown_shows_a_name_as_it_is(two_paths, name):
    command("ppo", "sac", "--labels", f"{name},other", "--table", "scores.md")
    tokens = MarkdownIt("js-default", {"html": True}).parse(Path("scores.md").read_text())
    cells = [[(part.type, part.content) for part in each.children] for each in tokens if each.type == "inline"]
    row = [name, "return", "3", "2.00 [-0.48, 4.48]", "21.00 [18.52, 23.48]", "13.00 [8.03, 17.97]"]
    assert cells[6:12] == [[("text", text)] for text in row]


def test_latex_gets_a_name_as_text_and_a_rate_with_its_percent_sign(two_paths):
    write_fit("rated", {1: {"avg_reward": 1.0, "success_rate": 0.5}}, task="env='B'")
    command("ppo", "sac", "--labels", r"a_b%|\x,[1]--&", "--table", "scores.tex")
    first, second = Path("scores.tex").read_text().splitlines()[5:7]
    assert first.startswith(r"a\_b\%\textbar{}\textbackslash{}x & return & 3 & 2.00 [$-$0.48, 4.48] & ")
    assert second.startswith(r"{}[1]-{}-\& & return")
    command("rated", "--metric", "success_rate", "--table", "scores.tex")
    assert r"rated & success\_rate & 1 & 50\% & 50\% \\" in Path("scores.tex").read_text()


@pytest.mark.parametrize(("sizes", "tolerance"), [((3, 3), 1e-12), ((4, 9), 1e-12), ((7, 8), 1e-12), ((20, 30), 0.03)])
def test_the_rank_test_is_scipys_also_with_ties(sizes, tolerance):
    rng = np.random.default_rng(0)
    for shift in (-1, 0, 2):
        first, second = rng.integers(0, 5, sizes[0]) + float(shift), rng.integers(0, 5, sizes[1]) + 0.0
        theirs = stats.mannwhitneyu(first, second, method=stats.PermutationMethod(random_state=0))
        expected = theirs.statistic / math.prod(sizes), theirs.pvalue
        assert rank_test(first, second) == pytest.approx(expected, abs=tolerance)
