"""A package is a package wherever pip put it, and the user's own files stay the user's."""

import importlib
import site
import subprocess
import sys
import textwrap
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

from rl_eval_callback.support.foreign import is_users
from tests.commands import command, train
from tests.training import callback

LIBRARY = """
    import torch

    class Model(torch.nn.Module):
        def forward(self, obs):
            return obs

        def save(self, obs):
            open("saved-by-the-library", "w").close()
            return obs
"""
PROJECT = """
    from shelf.models import Model
    from tests.training import Climber

    class Agent(Climber):
        def __init__(self):
            super().__init__()
            self.model = Model()
"""
SOURCE = {"shelf/__init__.py": "", "shelf/models.py": textwrap.dedent(LIBRARY)}


def pip_install(files, *options):
    about = {
        "METADATA": "Metadata-Version: 2.1\nName: shelf\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files = files | {f"shelf-1.dist-info/{name}": text for name, text in about.items()}
    with zipfile.ZipFile("shelf-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.writestr("shelf-1.dist-info/RECORD", "".join(f"{name},,\n" for name in files))
    pip = [sys.executable, "-m", "pip", "install", "--isolated", "--no-index", "--disable-pip-version-check"]
    subprocess.run([*pip, wheel.filename, *options], check=True, capture_output=True)


def written_to(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return folder


def under_a_prefix():
    """The layout of `--user`, and of the base of a venv with `--system-site-packages`."""
    pip_install(SOURCE, "--prefix", "local")
    return next(Path("local").rglob("shelf")).parent


@cache
def left_in_a_target():
    """The files that pip writes there. It is run once, since it takes a second."""
    pip_install(SOURCE, "--target", "once", "--no-compile")
    return {path.relative_to("once"): path.read_text() for path in Path("once").rglob("*") if path.is_file()}


def in_a_target(folder):
    return written_to(folder, left_in_a_target())


def by_an_old_pip():
    return written_to("deps", SOURCE | {"shelf-1.egg-info/installed-files.txt": "../shelf/models.py\nPKG-INFO\n"})


def editable():
    """The source has what setuptools leaves there, and lies in the folder whose record has the link to it."""
    source = written_to("deps/src", SOURCE | {"shelf.egg-info/SOURCES.txt": "shelf/models.py\n"})
    pip_install({"shelf.pth": "src\n"}, "--target", "deps")
    return source


INSTALLED = {
    "user or system": under_a_prefix,
    "target": lambda: in_a_target("deps"),
    "target in the project": lambda: in_a_target("."),
    "old pip": by_an_old_pip,
    "debian": lambda: written_to("usr/lib/python3/dist-packages", SOURCE),
    "platlib": lambda: written_to("venv/lib64/python3/site-packages", SOURCE),
}
OWN = {
    "editable": editable,
    "on the path": lambda: written_to("code", SOURCE),
    "beside a damaged record": lambda: written_to("code", SOURCE | {"other-1.dist-info/METADATA": ""}),
}


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    yield
    for name in ("shelf", "shelf.models", "project"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("place", [*INSTALLED, *OWN])
def test_the_command_follows_a_stored_method_without_trust_only_in_the_users_own_code(place, written, monkeypatch):
    monkeypatch.syspath_prepend(Path((INSTALLED | OWN)[place]()).absolute())
    project = written("project", PROJECT)
    assert (is_users("shelf.models"), is_users("project")) == (place in OWN, True)
    train(callback(policy="model"), module=project.Agent())
    checkpoint = torch.load("saved/step=1.ckpt", weights_only=True)
    checkpoint["callbacks"][callback().state_key]["settings"]["policy"] = "model.save"
    torch.save(checkpoint, "saved/step=1.ckpt")
    said = command("saved", "--module", "project.Agent", "--env", "tests.fakes.Echo", status=int(place in INSTALLED))
    assert Path("saved-by-the-library").exists() == (place in OWN)
    assert ("If you trust it, pass `--policy model.save`" in said.err) == (place in INSTALLED)


def test_a_target_that_a_pth_file_names_holds_packages(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    site.addsitedir(written_to("site", {"deps.pth": f"../{in_a_target('deps')}\n"}))
    assert not is_users(importlib.import_module("shelf.models").__name__)
