"""Run scripts, and see what they leave behind."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
QUICK_PATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests/startup")))
"""A `PYTHONPATH` with which an interpreter starts and exits sooner."""
PATIENCE_S = 120


def start_script(source, *arguments, collects_at_exit=False, **options):
    """`collects_at_exit` is for a test of how a program ends: its last garbage is then finalized as a user's is."""
    Path("script.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(ROOT) if collects_at_exit else QUICK_PATH}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py", *arguments], env=environment, **{**pipes, **options})


def run_script(source, *arguments, succeeds=True, **options):
    return finish(start_script(source, *arguments, **options), succeeds)


def finish(process, succeeds):
    with process:
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE_S)
        except subprocess.TimeoutExpired:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
            raise
    assert (process.returncode == 0) == succeeds, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    """Without those of which a process keeps one until it exits."""
    return {child for child in psutil.Process().children(recursive=True) if is_running(child) and not _stays(child)}


def _stays(child):
    """Python's resource trackers, W&B's service, and the fork server, whose forks have its command line."""
    try:
        command = " ".join(child.cmdline())
        if "forkserver" in command:
            return child.ppid() == os.getpid()
    except psutil.NoSuchProcess:
        return True
    return "resource_tracker" in command or "wandb" in command
