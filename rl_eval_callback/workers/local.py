"""A worker in a process on this machine. loky starts it without forking and without importing the user's script."""

import math
import multiprocessing
import os
import signal
import threading
import time
from concurrent import futures
from contextlib import suppress
from multiprocessing.connection import Connection

import loky

from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.workers.pool import CLOSE_PATIENCE_S, WorkerDied
from rl_eval_callback.workers.worker import SINGLE_THREADED, Worker


class LocalLink:
    """Implements `Link`. Each has an executor of its own, so that a worker keeps its share and its envs."""

    def __init__(self, blueprint: bytes) -> None:
        self._pulses, self._workers_end = multiprocessing.Pipe(duplex=False)
        self._executor = loky.ProcessPoolExecutor(
            1,
            initializer=_start,
            initargs=(blueprint, self._workers_end, os.getpid(), multiprocessing.get_start_method(allow_none=True)),
            env=SINGLE_THREADED,
        )
        self._future: futures.Future[Outcome | Failure] = self._executor.submit(os.getpid)

    def submit(self, payload: bytes, job: Job) -> None:
        try:
            self._future = self._executor.submit(_run, payload, job)
        except futures.BrokenExecutor as error:
            raise WorkerDied(_one_line(error)) from None

    def wait(self, timeout: float) -> Outcome | Failure | None:
        try:
            return self._future.result(timeout)
        except TimeoutError:
            return None
        except (futures.BrokenExecutor, SystemExit) as error:
            raise WorkerDied(_one_line(error)) from None

    def pulse(self) -> tuple[int, int] | None:
        latest = None
        while self._pulses.poll():
            latest = self._pulses.recv()
        return latest

    def stop(self, gently: bool) -> None:
        if gently and self._future.done():
            with suppress(Exception):
                self._executor.submit(_close).result(CLOSE_PATIENCE_S)
        self._executor.shutdown(kill_workers=True)
        self._pulses.close()
        self._workers_end.close()


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


_worker: Worker
_pulses: Connection


def _start(blueprint: bytes, pulses: Connection, parent: int, start_method: str | None) -> None:
    global _worker, _pulses
    multiprocessing.set_start_method(start_method, force=True)  # An AsyncVectorEnv cannot start under loky's own.
    # loky restarts a worker that has grown by 300 MB, which imports and envs alone can do.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    _worker, _pulses = Worker(blueprint), pulses
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides.
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(payload: bytes, job: Job) -> Outcome | Failure:
    return _worker.run(payload, job, lambda finished, step: _pulses.send((finished, step)))


def _close() -> None:
    _worker.close()
