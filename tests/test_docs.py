"""The docs' code runs, and their tables name what exists."""

import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from wandb_workspaces.workspaces import Workspace

from rl_eval_callback.errors import CHECKS
from rl_eval_callback.lightning.config import PARSERS
from rl_eval_callback.reporting import dashboard
from rl_eval_callback.results import METRIC_NAMES
from tests.processes import ROOT, run_script
from tests.training import Climber
from tests.wandb_runs import OfflineRun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def code_of(page):
    return "\n".join(blocks(page, "python"))


def test_the_readme_logs_a_score(not_logged_in):
    assert "over 32 episodes" in run_script(code_of(PAGES[0])).stdout
    assert OfflineRun().column("eval/step") == [0, 20, 40, 60, 80, 100]


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    assert run_script(code_of(page)).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert not [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()]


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
