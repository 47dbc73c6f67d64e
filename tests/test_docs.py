"""The docs' code runs, and their tables name what exists."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from wandb_workspaces.workspaces import Workspace

from rl_eval_callback import __version__
from rl_eval_callback.errors import CHECKS
from rl_eval_callback.lightning.config import PARSERS
from rl_eval_callback.reporting import dashboard
from rl_eval_callback.results import METRIC_NAMES
from tests.forked import run_forked
from tests.processes import ROOT, run_script
from tests.training import Climber
from tests.wandb_runs import OfflineRun

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"
"""Its code needs other libraries, so `tests/ecosystem` runs it."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def code_of(page):
    return "\n".join(blocks(page, "python"))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_readmes_program_prints_and_logs_a_score_that_its_command_repeats(not_logged_in):
    program = blocks(README, "python")[0]
    (printed,) = re.findall(r"return (\S+) .* over 32 episodes", run_script(program).stdout)
    assert OfflineRun().column("eval/step") == [0, 20, 40, 60, 80, 100]

    Path("train.py").write_text(program)
    _, *arguments = shlex.split(blocks(README, "bash")[0])
    scored = run_forked("from rl_eval_callback.cli import main; raise SystemExit(main())", *arguments, "--json")
    assert f"{json.loads(scored.stdout)['metrics']['avg_reward']:.5g}" == printed


def test_the_readmes_other_code_runs():
    exec("\n".join(blocks(README, "python")[1:]), names := {})
    assert names["evaluation"].prefix == "eval"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (README, RECIPES) and code_of(page)], ids=lambda page: page.name
)
def test_a_pages_code_runs(page):
    assert run_forked(code_of(page)).returncode == 0


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    assert [link for link in links if "://" not in link and not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page_and_every_extra():
    text = README.read_text()
    assert {ROOT / link for link in re.findall(r"^\| \[.+?\]\((.+?)\)", text, re.MULTILINE)} == set(PAGES[1:])
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"`\[(\w+)\]`", text)) == extras.keys() - {"dev"}


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == __version__


def test_every_setting_and_metric_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text()))
    assert {name for name in {*PARSERS, *METRIC_NAMES} if not name.endswith("_ci_high")} <= documented


def test_every_snippet_is_of_a_kind_that_is_run():
    openings = {line for page in PAGES for line in re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE)}
    assert openings == {"python", "yaml", "bash", "text"}


class Swings(Climber):
    def __init__(self):
        super().__init__()
        self.actor = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())

    def training_step(self, batch, batch_idx):
        return self.actor(torch.ones(3)).sum()


def test_the_yaml_for_lightning_cli_scores_each_task():
    (text,) = blocks(ROOT / "docs/lightning.md", "yaml")
    Path("config.yaml").write_text(text)
    arguments = ["fit", "--config=config.yaml", "--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    scores = LightningCLI(Swings, args=arguments).trainer.callback_metrics
    assert scores["eval/moon/avg_reward"] != scores["eval/earth/avg_reward"]


def test_the_shell_lines_work(monkeypatch):
    """Those of `rl-eval` have a test of their own. `make` only plans, since it would start this suite again."""
    lines = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines()]
    saved = []
    monkeypatch.setattr(Workspace, "save", lambda self: saved.append(self.project) or SimpleNamespace(url=""))
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program == "make":
            subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        elif program == "rl-eval-dashboard":
            dashboard.main(arguments)
        else:
            assert program == "rl-eval"
    assert saved == ["my-project"]


def test_every_check_is_on_its_page():
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/checks.md").read_text(), re.MULTILINE)) == set(CHECKS)
