import gc
import importlib
import inspect
import os
import signal
import sys
import textwrap
import threading
import traceback
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from lightning.fabric.utilities import registry
from lightning.pytorch.utilities import model_helpers

from tests.clocks import steady_clocks
from tests.forked import fork_workers
from tests.processes import ROOT, children, wait_until

# Before anything imports these libraries: no test may reach out of this machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", SDL_VIDEODRIVER="dummy")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", MASTER_ADDR="127.0.0.1", SDL_AUDIODRIVER="dummy")
os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Search for garbage less often, and never in what the test files import, which stays to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(autouse=True)
def scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    # Without a device, `torch.manual_seed` would only format the stack, for each kind that might yet start.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(autouse=True)
def same_on_any_machine(monkeypatch):
    steady_clocks(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def quick_lightning():
    """The same answers sooner. Each Trainer would read all packages' entry points, and each `load_from_checkpoint`
    would search all modules for the source of pytest's frames, of which it wants only the file names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "entry_points", cache(registry.entry_points))
        patch.setattr(model_helpers, "inspect", SimpleNamespace(**vars(inspect) | {"stack": traceback.extract_stack}))
        yield


@pytest.fixture(autouse=True)
def quick_workers(request, monkeypatch):
    """Other libraries' simulators, and CUDA, are tested in workers as users get them."""
    is_elsewhere = not set(request.path.relative_to(ROOT).parts).isdisjoint(request.config.getini("norecursedirs"))
    if not is_elsewhere:
        fork_workers(monkeypatch, may_lack_torch=bool(request.node.get_closest_marker("workers_without_torch")))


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
