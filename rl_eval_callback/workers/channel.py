"""Requests to a worker, and their replies. This is the same for every kind of worker, local or on Ray."""

import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from rl_eval_callback.errors import EvalError, Failure, StartOver

CLOSE_PATIENCE_S, START_PATIENCE_S, POLL_INTERVAL_S = 5, 120, 0.2


class WorkerDied(Exception):
    """The worker's process is gone. The message says how."""


class WorkerStuck(EvalError):
    """The worker has been silent for too long. Its owner has to stop it."""


class Heartbeat(NamedTuple):
    """What a busy worker sends between its answers."""

    finished: int = 0
    step: int = 0


class Channel(Protocol):
    """Carries messages to one `Host` and back, in order. It raises `WorkerDied` once that is gone."""

    def send(self, message: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes | None:
        """The next message; None if none has come in time."""

    def kill(self) -> None: ...


Reply = Callable[[], Any]
"""Waits for the answer to one request. Raises what the worker raised, or `WorkerDied`."""


class Worker:
    """One worker, as the process that owns it sees it."""

    def __init__(self, channel: Channel, timeout: float, while_waiting: Callable[[], object]) -> None:
        """The worker counts as stuck after `timeout` seconds of silence. `while_waiting` may raise, to give up."""
        self._channel, self._timeout, self._while_waiting = channel, timeout, while_waiting
        self._unanswered: deque[list[Any]] = deque()
        self.progress = Heartbeat()

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    def ask(self, method: str, *arguments: object, may_import: bool = False) -> Reply:
        """Call a method of its `Host`. With `may_import` it gets our `sys.path`, and more time without a heartbeat."""
        answer: list[Any] = []
        self._unanswered.append(answer)
        with suppress(WorkerDied):  # Waiting for the reply will show it.
            self._channel.send(pickle.dumps((method, arguments, sys.path if may_import else ())))
        patience = max(self._timeout, START_PATIENCE_S) if may_import else self._timeout
        return lambda: self._wait(answer, patience)

    def ask_to_close(self) -> Reply:
        self._timeout, self._while_waiting = CLOSE_PATIENCE_S, lambda: None
        return self.ask("close")

    def kill(self) -> None:
        self._channel.kill()

    def _wait(self, answer: list[Any], patience: float) -> Any:
        deadline = time.monotonic() + patience
        while not answer:
            message = self._channel.receive(POLL_INTERVAL_S)
            if message is not None:
                self._take(pickle.loads(message))
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                raise WorkerStuck(
                    f"A worker took no step for {self._timeout} s and was stopped; its env or policy is stuck. If "
                    "building the env or one step really takes that long, raise `worker_timeout`."
                )
            if not answer:
                self._while_waiting()
        if isinstance(answer[0], Failure):
            raise answer[0].error()
        if isinstance(answer[0], StartOver):
            raise answer[0]
        return answer[0]

    def _take(self, message: object) -> None:
        if isinstance(message, Heartbeat):
            self.progress = message
        else:
            self._unanswered.popleft().append(message)


def close_all(workers: Iterable[Worker]) -> None:
    """Stop these workers. Those that are idle may close their envs first."""
    workers = list(workers)
    with suppress(Exception):  # The user may have shut Ray down already.
        for closed in [worker.ask_to_close() for worker in workers if worker.is_idle]:
            with suppress(Exception):
                closed()
    for worker in workers:
        worker.kill()
