"""The workers that only step envs."""

from collections.abc import Callable

from rl_eval_callback.errors import StartOver
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.channel import Channel, Reply, Worker, WorkerDied, WorkerStuck, close_all


class EnvWorkers:
    """If one dies, all are replaced and the evaluation starts over, once."""

    def __init__(self, blueprint: bytes, settings: Settings, connect: Callable[[], Channel]) -> None:
        self._blueprint, self._connect, self._timeout = blueprint, connect, settings.worker_timeout
        self.size = settings.workers
        self.while_waiting: Callable[[], object] = lambda: None
        self.deaths = 0
        """In this evaluation."""
        self._workers: list[Worker] = []
        self._start()

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def load(self, blueprint: bytes) -> None:
        self._blueprint = blueprint
        self._loading = [worker.ask("load", blueprint, may_import=True) for worker in self._workers]

    def ask(self, worker: int, task: str | None, method: str, *arguments: object) -> Reply:
        """Call a method of that worker's `HostedEnvs` for the task."""
        if not self._workers:
            self._start()
        while self._loading:
            self._wait(self._loading[0])
            del self._loading[0]
        reply = self._workers[worker].ask("call", task, method, *arguments)
        return lambda: self._wait(reply)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        close_all(workers)

    def kill(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.kill()

    def _start(self) -> None:
        self._workers = [Worker(self._connect(), self._timeout, lambda: self.while_waiting()) for _ in range(self.size)]
        self.load(self._blueprint)

    def _wait(self, reply: Reply) -> object:
        try:
            return reply()
        except WorkerDied as death:
            self.kill()
            self.deaths += 1
            raise (StartOver() if self.deaths == 1 else death.for_the_second_time()) from None
        except WorkerStuck:
            self.kill()
            raise
