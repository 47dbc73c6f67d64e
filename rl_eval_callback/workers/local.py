"""A worker in a process on this machine. loky starts it without forking and without importing the user's script."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import psutil
from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from rl_eval_callback.workers.channel import WorkerDied

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class LocalChannel:
    """Implements `Channel` with a bare pipe, since an executor's round trip takes longer than most env steps."""

    def __init__(self, host: str, uses_torch: bool) -> None:
        """`host` is the import path of a `Server`."""
        self._pipe, theirs = multiprocessing.Pipe()
        start_method = multiprocessing.get_start_method(allow_none=True)
        arguments = theirs, host, _first_imported() if uses_torch else "numpy", os.getpid(), start_method
        self._process = get_context("loky").Process(target=_serve, args=arguments, env=_ONE_THREAD)
        self._process.start()
        theirs.close()

    def send(self, message: bytes) -> None:
        try:
            self._pipe.send_bytes(message)
        except OSError as error:
            raise WorkerDied(str(error)) from None

    def receive(self, timeout: float) -> bytes | None:
        with suppress(EOFError, OSError):
            return self._pipe.recv_bytes() if self._pipe.poll(timeout) else None
        self._process.join(1)
        raise WorkerDied(f"Its exit code was {self._process.exitcode}.")

    def kill(self) -> None:
        if self._process.is_alive():
            kill_process_tree(self._process)
        self._pipe.close()


def _first_imported() -> str:
    """Which of torch and NumPy this process imported first. A worker must keep that order.

    Where each brings an MKL, the first one does torch's products, and the last bits of the two differ.
    """
    packages = (name.partition(".")[0] for name in list(sys.modules))
    return next(name for name in packages if name in ("torch", "numpy"))


def _serve(pipe: Connection, host: str, first_import: str, parent: int, start_method: str | None) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # An AsyncVectorEnv cannot start under loky's own.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides.
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    if sys.platform != "win32":  # An env's own subprocesses would keep the pipe open after we have died.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    import_module(first_import)
    answer = resolve_name(host)(pipe.send_bytes).answer
    with pipe, suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(answer(pipe.recv_bytes()))


def _exit_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        watched = psutil.Process(parent)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
