"""A worker in a process on this machine. loky starts it without forking and without importing the user's script."""

import math
import multiprocessing
import os
import sys
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from operator import itemgetter
from typing import Any

import loky

from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.workers.process import CLOSE_PATIENCE_S, ENVIRONMENT, WorkerDied, settle_in
from rl_eval_callback.workers.worker import Worker


class LocalLink:
    """Implements `Link`. Each has an executor of its own, so that a worker keeps its share and its envs."""

    def __init__(self) -> None:
        self._pulses, self._workers_end = multiprocessing.Pipe(duplex=False)
        self._executor = loky.ProcessPoolExecutor(
            1,
            initializer=_Starter(),
            initargs=(self._workers_end, os.getpid(), multiprocessing.get_start_method(allow_none=True)),
            env=ENVIRONMENT,
        )
        self._future: futures.Future[Outcome | Failure] = self._executor.submit(os.getpid)

    def submit(self, plans: bytes | None, payload: bytes, job: Job) -> None:
        try:
            self._future = self._executor.submit(_run, plans, payload, job)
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


class _Starter:
    """Stands for `_start`, and unpickles to it after importing torch and NumPy in this process's order.

    Where each brings its own MKL, the one that is loaded first does torch's products, and their last bits differ.
    """

    def __call__(self, *arguments: Any) -> None:
        _start(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        packages = (name.partition(".")[0] for name in list(sys.modules))
        first = next(name for name in packages if name in ("torch", "numpy"))
        return itemgetter(1), ((_Import(first), _start),)


@dataclass
class _Import:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.name,)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


_worker: Worker
_pulses: Connection


def _start(pulses: Connection, parent: int, start_method: str | None) -> None:
    global _worker, _pulses
    settle_in(parent, start_method)
    # loky restarts a worker that has grown by 300 MB, which imports and envs alone can do.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    _worker, _pulses = Worker(), pulses


def _run(plans: bytes | None, payload: bytes, job: Job) -> Outcome | Failure:
    return _worker.run(plans, payload, job, lambda finished, step: _pulses.send((finished, step)))


def _close() -> None:
    _worker.close()
