"""The processes that only step envs, and the requests to them. Each answers in the order in which it was asked."""

import multiprocessing
import os
import pickle
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from rl_eval_callback.errors import StartOver
from rl_eval_callback.rollout.outcome import Failure
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers import process
from rl_eval_callback.workers.process import CLOSE_PATIENCE_S, PULSE_INTERVAL_S, START_PATIENCE_S, WorkerDied


class Channel(Protocol):
    """To one `EnvHost`. Its methods raise `WorkerDied` once that is gone."""

    def send(self, message: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes | None:
        """None after a silence, and no bytes for a sign of life."""

    def kill(self) -> None: ...


class Reply:
    def __init__(self, wait: Callable[["Reply"], None]) -> None:
        self._wait = wait
        self.message: bytes | None = None

    def get(self) -> Any:
        self._wait(self)
        answer = pickle.loads(self.message or b"")
        if isinstance(answer, Failure | StartOver):
            raise answer.error() if isinstance(answer, Failure) else answer
        return answer


class EnvWorkers:
    def __init__(self, plans: bytes, settings: Settings, connect: Callable[[], Channel]) -> None:
        self._plans, self._connect, self._silence_limit = plans, connect, settings.worker_timeout
        self.size = settings.workers
        self.pulse: Callable[[], object] = lambda: None
        """Called while we wait."""
        self.deaths = 0
        """In this evaluation."""
        self._workers: list[tuple[Channel, deque[Reply]]] = []
        self._start()

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def load(self, plans: bytes) -> None:
        self._plans = plans
        self._loading = [self._send(worker, None, "load", plans) for worker in range(len(self._workers))]

    def ask(self, worker: int, task: str | None, method: str, *arguments: object) -> Reply:
        if not self._workers:
            self._start()
        while self._loading:
            self._loading[0].get()
            del self._loading[0]
        return self._send(worker, task, method, *arguments)

    def close(self) -> None:
        self._silence_limit, self._loading, self.pulse = CLOSE_PATIENCE_S, [], lambda: None
        with suppress(Exception):
            for reply in [self._send(worker, None, "close_all") for worker in range(len(self._workers))]:
                reply.get()
        self.kill()

    def kill(self) -> None:
        workers, self._workers = self._workers, []
        for channel, _ in workers:
            channel.kill()

    def _start(self) -> None:
        self._workers = [(self._connect(), deque()) for _ in range(self.size)]
        self.load(self._plans)

    def _send(self, worker: int, task: str | None, method: str, *arguments: object) -> Reply:
        channel, waiting = self._workers[worker]
        patience = max(self._silence_limit, START_PATIENCE_S if method == "load" else 0)
        waiting.append(reply := Reply(lambda reply: self._wait(channel, waiting, reply, patience)))
        with suppress(WorkerDied):  # Waiting for the reply will show it.
            channel.send(pickle.dumps((task, method, arguments)))
        return reply

    def _wait(self, channel: Channel, waiting: deque[Reply], reply: Reply, patience: float) -> None:
        heard = time.monotonic()
        while reply.message is None:
            try:
                message = channel.receive(PULSE_INTERVAL_S)
            except WorkerDied as death:
                self.kill()
                self.deaths += 1
                raise (StartOver() if self.deaths == 1 else process.died_twice(death)) from None
            if message:
                waiting.popleft().message = message
            else:
                self.pulse()
            if message is not None:
                heard = time.monotonic()
            elif time.monotonic() > heard + patience:
                self.kill()
                raise process.stuck(self._silence_limit)


class LocalChannel:
    """Implements `Channel`. A bare pipe, since an executor's round trip takes longer than most steps."""

    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, os.getpid(), multiprocessing.get_start_method(allow_none=True)
        self._process = get_context("loky").Process(target=process.host_envs, args=arguments, env=process.ENVIRONMENT)
        self._process.start()
        theirs.close()

    def send(self, message: bytes) -> None:
        try:
            self._pipe.send_bytes(message)
        except OSError as error:
            raise WorkerDied(str(error)) from None

    def receive(self, timeout: float) -> bytes | None:
        with suppress(EOFError, OSError):
            if self._pipe.poll(timeout):
                return self._pipe.recv_bytes()
            if self._process.is_alive():  # Its own children may keep the pipe open.
                return None
        self._process.join(1)
        raise WorkerDied(f"Its exit code was {self._process.exitcode}.")

    def kill(self) -> None:
        if self._process.is_alive():
            kill_process_tree(self._process)
        self._pipe.close()
