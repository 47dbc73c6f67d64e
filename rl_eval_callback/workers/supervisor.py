"""Looks after workers of either kind: starts them, gives them the envs' blueprint, and replaces them after a fault."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rl_eval_callback.errors import EvalError, StartOver
from rl_eval_callback.workers.channel import Channel, Heartbeat, Reply, Worker, WorkerDied, WorkerStuck


class Supervisor:
    """A set of workers that live and die together.

    The first death in an evaluation starts it over, and the second fails it. `rollout.retrying` makes the new attempt.
    """

    def __init__(self, size: int, connect: Callable[[], Channel], timeout: float) -> None:
        """A worker is stuck after `timeout` seconds of silence."""
        self.size, self._connect, self._timeout = size, connect, timeout
        self.while_waiting: Callable[[], object] = lambda: None
        """Called again and again during a wait. It may raise, to give up."""
        self._workers: list[Worker] = []
        self._starting: list[Reply] = []
        self._blueprint = b""
        self._loaded: bytes | None = None
        self._has_lost_one = False

    @property
    def is_ready(self) -> bool:
        """Whether its workers are running, and have this evaluation's blueprint."""
        return bool(self._workers) and self._loaded is self._blueprint

    @property
    def progress(self) -> Heartbeat:
        """The latest heartbeat of its first worker."""
        return next((worker.progress for worker in self._workers), Heartbeat())

    def start(self) -> None:
        """Start the workers without waiting, so that they do their imports while the caller goes on."""
        if not self._workers:
            self._workers = [Worker(self._connect(), self._timeout, self._on_waiting) for _ in range(self.size)]
            # Sending one anything large would block until it has done its imports.
            self._starting, self._loaded = [worker.ask("ping", may_import=True) for worker in self._workers], None

    def begin_evaluation(self, blueprint: bytes) -> None:
        self._blueprint, self._has_lost_one = blueprint, False
        for worker in self._workers:
            worker.progress = Heartbeat()

    def ask(self, worker: int, method: str, *arguments: object, may_import: bool = False) -> Reply:
        """Call a method of that worker's `Host`. The reply raises `StartOver` if the workers had to be replaced."""
        if not self.is_ready:
            self._load()
        reply = self._workers[worker].ask(method, *arguments, may_import=may_import)
        return lambda: self._wait(reply)

    def kill_unless_usable(self) -> None:
        """After an error, which has closed the workers' envs, keep the workers only if they can build new ones."""
        with suppress(Exception):
            if all(worker.is_idle and worker.ask("can_build_again")() for worker in self._workers):
                return
        self.kill()

    def kill(self) -> None:
        for worker in self.release():
            worker.kill()

    def release(self) -> list[Worker]:
        """Hand the workers over, for closing."""
        workers, self._workers = self._workers, []
        return workers

    def _load(self) -> None:
        self.start()
        while self._starting:
            self._wait(self._starting.pop())
        for reply in [worker.ask("load", self._blueprint, may_import=True) for worker in self._workers]:
            self._wait(reply)
        self._loaded = self._blueprint

    def _on_waiting(self) -> None:
        self.while_waiting()

    def _wait(self, reply: Reply) -> Any:
        try:
            return reply()
        except WorkerStuck:
            self.kill()
            raise
        except WorkerDied as death:
            self.kill()
            if self._has_lost_one:
                raise EvalError(
                    "A worker died twice on the same episodes, so the env or the policy crashes it or memory runs "
                    f"out. Evaluate in-process to see the crash. ({death})"
                ) from None
            self._has_lost_one = True
            raise StartOver("A worker has died.") from None  # The same seeds and rows give the same bits.
