"""What both kinds of worker have in common: how their process starts and ends, and how their faults are told."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from rl_eval_callback.errors import EvalError

CLOSE_PATIENCE_S, START_PATIENCE_S, PULSE_INTERVAL_S = 5, 120, 0.2
IS_WORKER = "RL_EVAL_CALLBACK_WORKER"
ENVIRONMENT = dict.fromkeys((IS_WORKER, "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerDied(Exception):
    pass


def died_twice(death: WorkerDied) -> EvalError:
    return EvalError(
        "A worker died twice on the same episodes, so the env or the policy crashes it or memory runs out. "
        f"Evaluate in-process to see the crash. ({death})"
    )


def stuck(seconds: float) -> EvalError:
    return EvalError(
        f"A worker took no step for {seconds} s and was stopped; its env or policy is stuck. If building the env or "
        "one step really takes that long, raise `worker_timeout`."
    )


def refuse_workers_of_workers() -> None:
    if os.environ.get(IS_WORKER):
        raise EvalError(
            "A worker imported a module of yours that evaluates with workers as it is imported. Put that code under "
            '`if __name__ == "__main__":`.'
        )


def settle_in(parent: int, start_method: str | None) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # An AsyncVectorEnv cannot start under loky's own.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides.
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def host_envs(pipe: Connection, parent: int, start_method: str | None) -> None:
    from rl_eval_callback.workers.env_host import EnvHost

    due = 0.0

    def pulse() -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + PULSE_INTERVAL_S
            pipe.send_bytes(b"")

    settle_in(parent, start_method)
    host = EnvHost(pulse)
    with suppress(EOFError, ConnectionError):
        while True:
            message = pipe.recv_bytes()
            due = time.monotonic() + PULSE_INTERVAL_S
            pipe.send_bytes(host.answer(message))


def _exit_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        watched = psutil.Process(parent)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
