"""Flags that are refused before any checkpoint is scored."""

import sys
from pathlib import Path

import pytest

from rl_eval_callback.cli import parser
from tests.commands import CLIMBER, command, write


def test_saving_episodes_without_minari_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    write("saved/one.ckpt")
    output = command("saved", *CLIMBER, "--env", "tests.fakes:Echo", "--save-episodes", "datasets", status=2)
    assert ("`[minari]` extra" in output.err, output.out, Path("datasets").exists()) == (True, "", False)


@pytest.mark.parametrize("text", ['{"moon": {"env_kwargs": ', '"moon": {"env_kwargs": {}}}', "moon: {g: 1}", "[a, b]"])
def test_tasks_in_broken_json_get_the_parsers_message(text, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["saved", *CLIMBER, "--tasks", text])
    assert "is not JSON (" in capsys.readouterr().err
