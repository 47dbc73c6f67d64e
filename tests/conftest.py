import importlib
import os
import signal
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.clocks import steady_clocks
from tests.processes import children, wait_until

# Before anything imports these libraries: no test may reach out of this machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", SDL_VIDEODRIVER="dummy")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", MASTER_ADDR="127.0.0.1", SDL_AUDIODRIVER="dummy")
os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def same_on_any_machine(monkeypatch):
    steady_clocks(monkeypatch)


@pytest.fixture
def restored_signals():
    """After Ctrl-C, Lightning leaves SIGINT ignored."""
    before = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def clean_exit():
    """The test must leave no process and none of our threads."""
    before = children()
    yield
    wait_until(lambda: children() <= before)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rl-eval")]


@pytest.fixture
def written(monkeypatch, tmp_path):
    """Writes a module of the user's, and imports it."""

    def write(name, source):
        Path(f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return write


@pytest.fixture
def not_logged_in(monkeypatch, tmp_path):
    """A new user's W&B: no key, and no offline mode forced on it."""
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # Should it try, it stays on this machine.
