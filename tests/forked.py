"""Workers and scripts that start at once, since they are forked from a server that has imported the libraries.

A new interpreter takes seconds to import torch and Lightning. The server is one, and runs no test. So its forks know
as little of a test as a new interpreter would. A test of what a process imports, or of how it starts or exits, uses
`run_script`, where nothing is forked.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import textwrap
from functools import cache
from multiprocessing import connection, forkserver, popen_forkserver
from multiprocessing.context import SpawnProcess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from loky.backend.process import LokyProcess

from tests.processes import PATIENCE_S, ROOT, kill_tree

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SERVERS_ENVIRONMENT = os.environ | _ONE_THREAD | {"PYTHONPATH": str(ROOT)}
_start_interpreter = LokyProcess._Popen


@cache
def _start_server():
    with mock.patch.dict(os.environ, _SERVERS_ENVIRONMENT, clear=True):
        forkserver.set_forkserver_preload(["tests.preloaded"])
        forkserver.ensure_running()


class _Fork(SpawnProcess):
    @staticmethod
    def _Popen(process):
        _start_server()
        environment = os.environ | getattr(process, "env", {})
        process._target, process._args = _begin, (environment, process._target, *process._args)
        return popen_forkserver.Popen(process)


def _begin(environment, target, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # Or all forks would draw the same numbers.
    torch.seed()
    # A fork has the server's address, but would start a server of its own.
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    fork_workers(pytest.MonkeyPatch(), only_with_torch=False)
    SpawnProcess._Popen = staticmethod(_Fork._Popen)
    target(*arguments)


def fork_workers(monkeypatch, only_with_torch):
    def start(process):
        has_torch = "torch" in process._args  # A worker is told what to import first.
        return _Fork._Popen(process) if has_torch or not only_with_torch else _start_interpreter(process)

    monkeypatch.setattr(LokyProcess, "_Popen", staticmethod(start))


def run_forked(source, *arguments, succeeds=True):
    """As `run_script`. A script that starts workers needs a main guard here."""
    return _run(source, arguments, [{}], succeeds)


def run_on_two_ranks(source, succeeds=True):
    """Start both ranks from outside, as torchrun does. Lightning would start the second as a new interpreter."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    return _run(source, (), [job | {"LOCAL_RANK": rank} for rank in "01"], succeeds)


def _run(source, arguments, environments, succeeds):
    Path("script.py").write_text(textwrap.dedent(source))
    readers, writers = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(2)), strict=True)
    processes = [_Fork(target=_run_as_main, args=(arguments, each, writers)) for each in environments]
    for process in processes:
        process.start()
    for writer in writers:
        writer.close()
    try:
        stdout, stderr = _read_to_the_end(readers)
        for process in processes:
            process.join(PATIENCE_S)
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                kill_tree(process.pid)
    assert all(status is not None and (status == 0) == succeeds for status in statuses), stderr
    return subprocess.CompletedProcess(arguments, statuses[0], stdout, stderr)


def _read_to_the_end(pipes):
    """That comes when the processes that the script has started have closed them too."""
    texts, still_open = dict.fromkeys(pipes, b""), set(pipes)
    while still_open:
        ready = connection.wait(still_open, PATIENCE_S)
        assert ready, f"The script does not end. It said {list(texts.values())}."
        for pipe in ready:
            texts[pipe] += (part := os.read(pipe.fileno(), 2**16))
            if not part:
                still_open.remove(pipe)
    return [text.decode() for text in texts.values()]


def _run_as_main(arguments, environment, pipes):
    for pipe, stream in zip(pipes, (sys.stdout, sys.stderr), strict=True):
        with pipe:
            os.dup2(pipe.fileno(), stream.fileno())
    os.environ.update(environment, PYTHONPATH=str(ROOT))
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["script.py", *arguments]
    sys.path.insert(0, os.getcwd())
    runpy.run_path(os.path.abspath("script.py"), run_name="__main__")
