"""Workers, ranks and scripts that start at once, since they are forked from a server that has imported the libraries.

A new interpreter takes seconds to import torch and Lightning. The server is one, and runs no test. So its forks know
as little of a test as a new interpreter would. A test of what a process imports, or of how it starts or exits, uses
`run_script`, where nothing is forked.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
import threading
import time
from functools import cache
from multiprocessing import connection, forkserver, popen_forkserver, spawn
from multiprocessing.context import SpawnProcess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies.launchers import subprocess_script
from loky.backend.process import LokyProcess

from tests import preloaded_without_torch
from tests.processes import QUICK_PATH, finish, start_script

_CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()
"""Neither Apple's libraries nor CUDA bear it. There, all processes are new interpreters."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SERVERS_ENVIRONMENT = os.environ | _ONE_THREAD | {"PYTHONPATH": QUICK_PATH}
_start_interpreter = LokyProcess._Popen
_starting = threading.Lock()
"""Workers are started by several threads, and the server's start swaps the environment for a moment."""


@cache
def _start_server():
    forkserver.set_forkserver_preload(["tests.preloaded"])
    _pass_on(_SERVERS_ENVIRONMENT)
    try:
        forkserver.ensure_running()
    finally:
        _pass_on(os.environ)


def _pass_on(environment):
    """Set what a new process inherits. `os.environ` stays as it is, since another thread may be reading it."""
    for name in (os.environ.keys() | _SERVERS_ENVIRONMENT.keys()) - environment.keys():
        os.unsetenv(name)
    for name, value in environment.items():
        os.putenv(name, value)


def _fork(process):
    """In place of the `_Popen` of a spawned process, which imports the script first."""
    with _starting:
        _start_server()
        environment = os.environ | getattr(process, "env", {})
    key = getattr(forkserver._forkserver, "_forkserver_authkey", None)  # Since Python 3.14.
    process._target, process._args = _begin, (environment, key, process._target, *process._args)
    return popen_forkserver.Popen(process)


@cache
def _server_without_torch():
    server = forkserver.ForkServer()
    with mock.patch.dict(os.environ, _SERVERS_ENVIRONMENT, clear=True):
        server.set_forkserver_preload([preloaded_without_torch.__name__])
        server.ensure_running()
    return server


def _fork_without_torch(process):
    arguments = os.environ | process.env, process._target, *process._args
    process._target, process._args = preloaded_without_torch.begin, arguments
    with mock.patch.object(forkserver, "connect_to_new_process", _server_without_torch().connect_to_new_process):
        return popen_forkserver.Popen(process)


def _fork_without_the_script(process, fork=_fork):
    preparation = spawn.get_preparation_data

    def without_main(name):
        return {key: value for key, value in preparation(name).items() if not key.startswith("init_main")}

    with mock.patch.object(spawn, "get_preparation_data", without_main):
        return fork(process)


class _Fork(SpawnProcess):
    _Popen = staticmethod(_fork_without_the_script)


def _begin(environment, key, target, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # Or all forks would draw the same numbers.
    torch.seed()
    # A fork has the server's address, but would start a server of its own.
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    forkserver._forkserver._forkserver_authkey = key
    fork_workers(pytest.MonkeyPatch(), may_lack_torch=False)
    SpawnProcess._Popen = staticmethod(_fork)
    target(*arguments)


def fork_workers(monkeypatch, may_lack_torch):
    def start(process):
        has_torch = "torch" in process._args  # A worker is told what to import first.
        return _fork_without_the_script(process, _fork_without_torch if may_lack_torch and not has_torch else _fork)

    if _CAN_FORK:
        monkeypatch.setattr(LokyProcess, "_Popen", staticmethod(start))


def run_forked(source, *arguments, succeeds=True):
    """As `run_script`, but nothing runs `atexit`."""
    return finish(start_forked(source, *arguments), succeeds)


def start_forked(source, *arguments, forks_workers=True):
    """As `start_script`. Forked workers are the server's children, and not the script's."""
    if not _CAN_FORK:
        return start_script(source, *arguments)
    Path("script.py").write_text(textwrap.dedent(source))
    readers, writers = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(2)), strict=True)
    return _Script(["script.py", *arguments], {"PYTHONPATH": QUICK_PATH}, writers, readers, forks_workers)


def _start_rank(command, env, cwd):
    """In place of the `Popen` with which Lightning runs the script again."""
    return _Script(command[1:], env, [connection.Connection(os.dup(number)) for number in (1, 2)])


class _Script:
    """The part of `subprocess.Popen` that the tests and Lightning use."""

    def __init__(self, args, env, writers, readers=(), forks_workers=True):
        self.args, self._readers = args, readers
        self._process = _Fork(target=_run, args=(args, env, writers, forks_workers))
        self._process.start()
        multiprocessing.process._children.remove(self._process)  # Or a rank that fails would wait for the other.
        self.pid = self._process.pid
        for writer in writers:
            writer.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout):
        """The output ends when the processes that the script has started have closed it too."""
        texts, still_open = dict.fromkeys(self._readers, b""), set(self._readers)
        deadline = time.monotonic() + timeout
        while still_open:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout, *texts.values())
            for pipe in connection.wait(still_open, 1):
                texts[pipe] += (part := os.read(pipe.fileno(), 2**16))
                if not part:
                    still_open.remove(pipe)
        self._process.join()
        return [text.decode() for text in texts.values()]


def _run(args, env, writers, forks_workers):
    for writer, stream in zip(writers, (sys.stdout, sys.stderr), strict=True):
        with writer:
            os.dup2(writer.fileno(), stream.fileno())
    if not forks_workers:
        LokyProcess._Popen = staticmethod(_start_interpreter)
    subprocess_script.subprocess = SimpleNamespace(Popen=_start_rank)
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = args
    sys.path.insert(0, os.getcwd())
    runpy.run_path(os.path.abspath(args[0]), run_name="__main__")
