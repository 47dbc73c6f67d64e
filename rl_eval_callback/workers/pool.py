"""Long-lived workers that each play a fixed shard of every evaluation, in the order of submission."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.observers import PROGRESS_INTERVAL_S, OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.channel import Channel, Heartbeat, Worker, WorkerDied, close_all
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.snapshot import snapshot


class Supervisor:
    """A worker, and the thread that watches it, replaces it, and feeds it one job at a time."""

    def __init__(self, connect: Callable[[], Channel], timeout: float) -> None:
        self._connect, self._timeout = connect, timeout
        self._worker: Worker | None = None
        self._blueprint: bytes | None = None
        self._closing = threading.Event()
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="rl-eval")
        self._thread.submit(self._started)

    @property
    def progress(self) -> Heartbeat:
        return Heartbeat() if (worker := self._worker) is None else worker.progress

    def submit(self, blueprint: bytes, snapshot: bytes, job: Job) -> futures.Future[Outcome]:
        return self._thread.submit(self._play, blueprint, snapshot, job)

    def give_up(self) -> None:
        self._closing.set()

    def release(self) -> Worker | None:
        """After `give_up`: end the thread, and hand over its worker."""
        self._thread.shutdown()
        return self._worker

    def _started(self) -> Worker:
        if self._worker is None:
            self._worker, self._blueprint = Worker(self._connect(), self._timeout, self._refuse_if_closed), None
            # Sending it anything large would block until it has done its imports.
            self._worker.ask("ping", may_import=True)()
        return self._worker

    def _play(self, blueprint: bytes, snapshot: bytes, job: Job) -> Outcome:
        with suppress(WorkerDied):
            return self._attempt(blueprint, snapshot, job)
        try:
            return self._attempt(blueprint, snapshot, job)  # The same seeds and rows, so the same bits.
        except WorkerDied as death:
            raise death.for_the_second_time() from None

    def _attempt(self, blueprint: bytes, snapshot: bytes, job: Job) -> Outcome:
        self._refuse_if_closed()
        try:
            worker = self._started()
            worker.progress = Heartbeat()
            if blueprint is not self._blueprint:
                worker.ask("load", blueprint, may_import=True)()
                self._blueprint = blueprint
            outcome: Outcome = worker.ask("play", snapshot, job, may_import=True)()
        except Exception:
            self._kill_unless_usable()
            raise
        worker.progress = Heartbeat(len(outcome.episodes))
        return outcome

    def _kill_unless_usable(self) -> None:
        if (worker := self._worker) is None:
            return
        with suppress(Exception):
            if worker.is_idle and worker.ask("can_build_again")():
                return
        self._worker = None
        worker.kill()

    def _refuse_if_closed(self) -> None:
        if self._closing.is_set() or not threading.main_thread().is_alive():
            raise EvalError("The evaluator was closed.")


class Replies:
    """Implements `Pending`."""

    def __init__(self, supervisors: list[Supervisor], parts: list[futures.Future[Outcome]]) -> None:
        self._supervisors = supervisors
        self._parts = parts

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def result(self, on_progress: OnProgress | None) -> Outcome:
        waiting = set(self._parts)
        while waiting:
            done, waiting = futures.wait(waiting, PROGRESS_INTERVAL_S, futures.FIRST_COMPLETED)
            for part in done:
                part.result()  # A failure does not wait for the other workers.
            if waiting and on_progress is not None:
                finished, steps = zip(*(supervisor.progress for supervisor in self._supervisors), strict=True)
                on_progress(sum(finished), max(steps))
        return merge([part.result() for part in self._parts])


class Pool:
    """Implements `Runner`."""

    plays_meanwhile = True

    def __init__(self, blueprint: Callable[[], bytes], settings: Settings, connect: Callable[[], Channel]) -> None:
        self._current_blueprint, self._blueprint = blueprint, blueprint()
        self._supervisors = [Supervisor(connect, settings.worker_timeout) for _ in range(settings.workers)]

    def reconfigure(self) -> None:
        self._blueprint = self._current_blueprint()

    def take(self, agent: Agent) -> Payload:
        return snapshot(agent)

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Replies:
        assert isinstance(payload, bytes)
        if on_step is not None:
            raise EvalError("`on_step` runs in this process only. Pass `policy_in_workers=False`, or `num_workers=0`.")
        count, replay = len(self._supervisors), list(job.replay.items())
        if replay:
            jobs = [replace(job, replay=dict(replay[position::count])) for position in range(min(count, len(replay)))]
        else:
            jobs = [replace(job, shard=job.shard.part(position, count)) for position in range(count)]
        return Replies(
            self._supervisors,
            [
                supervisor.submit(self._blueprint, payload, part)
                for supervisor, part in zip(self._supervisors, jobs, strict=False)
            ],
        )

    def close(self) -> None:
        supervisors, self._supervisors = self._supervisors, []
        for supervisor in supervisors:
            supervisor.give_up()
        close_all(filter(None, (supervisor.release() for supervisor in supervisors)))
