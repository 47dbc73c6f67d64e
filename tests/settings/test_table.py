"""Every door takes the settings of the one table, and shows their help."""

import inspect
import re

import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser

from rl_eval_callback import Evaluator, RLEvalCallback, evaluate
from rl_eval_callback.cli import parser
from rl_eval_callback.settings import PARSERS, Settings
from rl_eval_callback.settings.table import TABLE
from tests.commands import KEY
from tests.processes import ROOT
from tests.stored_normalizers import DATA
from tests.stored_policies import SUITE, Clips
from tests.training import callback, fit


def squeezed(text):
    return "".join(text.split())


@pytest.mark.parametrize(
    ("door", "settings", "others"),
    [
        (Evaluator, PARSERS, {"env"}),
        (evaluate, PARSERS, {"policy", "env", "normalizer", "on_step"}),
        (RLEvalCallback, TABLE, {"prefix"}),
    ],
)
def test_a_signature_has_the_tables_keywords_and_no_default_of_its_own(door, settings, others):
    parameters = inspect.signature(door).parameters
    assert parameters.keys() == {*settings, *others, "unknown"}
    for name in settings:
        # In the callback, None leaves the setting to the hparams.
        assert parameters[name].default in ((None,) if door is RLEvalCallback else (None, TABLE[name].default))


def test_each_default_passes_its_own_parser_unchanged():
    defaults = {name: setting.default for name, setting in TABLE.items() if setting.default is not None}
    assert {name: TABLE[name].parser(name, value) for name, value in defaults.items()} == defaults


def test_settings_share_no_default_that_can_be_changed():
    Settings().env_kwargs["g"] = 1
    assert Settings().env_kwargs == TABLE["env_kwargs"].default == {}


@pytest.mark.parametrize(("door", "names"), [(Evaluator, ["env", *PARSERS]), (RLEvalCallback, TABLE)])
def test_a_docstring_gives_each_settings_help(door, names):
    assert [name for name in names if f"\n    {name}: {TABLE[name].help}" not in inspect.getdoc(door)] == []


def test_lightning_cli_shows_each_settings_help():
    arguments = LightningArgumentParser()
    arguments.add_lightning_class_args(RLEvalCallback, "evaluation")
    shown = squeezed(arguments.format_help())
    assert [name for name, setting in TABLE.items() if squeezed(setting.help) not in shown] == []


def test_the_command_has_a_flag_with_its_help_for_each_setting_but_the_schedule_and_what_only_a_result_holds():
    flags = vars(parser().parse_args(["run", "--module", "Agent"])).keys() & TABLE.keys()
    assert flags == {"env", "policy", "normalizer", *PARSERS} - {"num_videos", "trajectories"}
    shown = squeezed(parser().format_help())
    assert [name for name in flags if squeezed(TABLE[name].help) not in shown] == []


def test_the_manual_gives_the_tables_plain_defaults():
    page = (ROOT / "docs/settings.md").read_text()
    stated = dict(re.findall(r'^\| `(\w+)` \| `?"?([\d,]+|True|False|local)"?`? \|', page, re.MULTILINE))
    plain = {name: str(setting.default) for name, setting in TABLE.items() if isinstance(setting.default, int | str)}
    assert {name: text.replace(",", "") for name, text in stated.items()} == plain


def test_settings_are_stored_as_format_2_stored_them():
    fit(Clips(), callback(**SUITE), max_steps=1).save_checkpoint("today.ckpt")
    paths = "today.ckpt", DATA / "format-2-suite.ckpt"
    today, released = (torch.load(path, weights_only=True)["callbacks"][KEY]["settings"] for path in paths)
    added = {"epsilon": 0.0, "stop_on_success": False, "trajectories": False}
    assert today == released | added | {"background": False, "num_workers": 0, "policy_in_workers": None}
