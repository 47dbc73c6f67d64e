"""The docs' code runs, and their tables name what exists."""

import inspect
import re

import pytest

from rl_eval_callback import Evaluator, RLEvalCallback, evaluate
from rl_eval_callback.lightning.config import PARSERS
from rl_eval_callback.results import METRIC_NAMES
from tests.processes import ROOT, run_script
from tests.wandb_runs import OfflineRun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def test_the_readme_logs_a_score(not_logged_in):
    assert "over 32 episodes" in run_script(code_of(PAGES[0])).stdout
    assert OfflineRun().column("eval/step") == [0, 20, 40, 60, 80, 100]


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    assert run_script(code_of(page)).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert not [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()]


def test_every_setting_and_metric_is_documented_and_in_the_signatures():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text()))
    assert {name for name in {*PARSERS, *METRIC_NAMES} if not name.endswith("_ci_high")} <= documented
    shared = [set(inspect.signature(each).parameters) for each in (Evaluator, evaluate, RLEvalCallback)]
    assert shared[0] <= shared[1] & shared[2]
