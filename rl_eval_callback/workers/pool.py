"""Long-lived workers that each play a fixed share of every evaluation, in the order of submission."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.rollout.observers import PROGRESS_INTERVAL_S, OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Failure, Outcome, merge
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.process import START_PATIENCE_S, WorkerDied, died_twice, stuck
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.snapshot import snapshot


class Link(Protocol):
    """One worker process. `submit`, `wait` and `pulse` raise `WorkerDied` once it is gone."""

    def submit(self, plans: bytes | None, payload: bytes, job: Job) -> None: ...

    def wait(self, timeout: float) -> Outcome | Failure | None: ...

    def pulse(self) -> tuple[int, int] | None:
        """The latest progress, if there has been any since the last call."""

    def stop(self, gently: bool) -> None:
        """End the process; `gently`, let it close its envs first."""


class Supervisor:
    """A worker, and the thread that watches it, replaces it, and feeds it one job at a time."""

    def __init__(self, connect: Callable[[], Link], silence_limit: float) -> None:
        self._connect = connect
        self._silence_limit = silence_limit
        self._link: Link | None = None
        self._plans: bytes | None = None
        self._closing = threading.Event()
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="rl-eval")
        self._thread.submit(self._linked)
        self.progress = (0, 0)

    def submit(self, plans: bytes, payload: bytes, job: Job) -> futures.Future[Outcome | Failure]:
        return self._thread.submit(self._play, plans, payload, job)

    def begin_closing(self) -> None:
        self._closing.set()
        with suppress(RuntimeError):  # At the interpreter's exit, the thread has ended already.
            self._thread.submit(self._drop, gently=True)

    def finish_closing(self) -> None:
        self._thread.shutdown()
        self._drop()

    def _linked(self) -> Link:
        self._link = self._link or self._connect()
        return self._link

    def _drop(self, gently: bool = False) -> None:
        link, self._link, self._plans = self._link, None, None
        if link is not None:
            link.stop(gently)

    def _play(self, plans: bytes, payload: bytes, job: Job) -> Outcome | Failure:
        try:
            return self._attempt(plans, payload, job)
        except WorkerDied:
            self._drop()
        try:
            return self._attempt(plans, payload, job)  # The same seeds and rows, so the same bits.
        except WorkerDied as death:
            self._drop()
            raise died_twice(death) from None

    def _attempt(self, plans: bytes, payload: bytes, job: Job) -> Outcome | Failure:
        if self._is_abandoned():
            raise EvalError("The evaluator was closed.")
        link = self._linked()
        link.submit(None if plans is self._plans else plans, payload, job)
        self._plans, self.progress = plans, (0, 0)
        deadline = time.monotonic() + max(self._silence_limit, START_PATIENCE_S)  # Importing torch takes a while.
        while (outcome := link.wait(PROGRESS_INTERVAL_S)) is None:
            if (pulse := link.pulse()) is not None:
                self.progress, deadline = pulse, time.monotonic() + self._silence_limit
            if self._is_abandoned() or time.monotonic() > deadline:
                self._drop()
                raise stuck(self._silence_limit)
        link.pulse()
        if isinstance(outcome, Failure) and outcome.needs_new_process:
            self._drop()
        self.progress = (len(outcome.episodes) if isinstance(outcome, Outcome) else 0, 0)
        return outcome

    def _is_abandoned(self) -> bool:
        return self._closing.is_set() or not threading.main_thread().is_alive()


class Replies:
    """Implements `Pending`."""

    def __init__(self, supervisors: list[Supervisor], parts: list[futures.Future[Outcome | Failure]]) -> None:
        self._supervisors = supervisors
        self._parts = parts

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def result(self, on_progress: OnProgress | None) -> Outcome:
        waiting = set(self._parts)
        while waiting:
            done, waiting = futures.wait(waiting, PROGRESS_INTERVAL_S, futures.FIRST_COMPLETED)
            for part in done:
                if isinstance(failure := part.result(), Failure):
                    raise failure.error()
            if waiting and on_progress is not None:
                finished, steps = zip(*(supervisor.progress for supervisor in self._supervisors), strict=True)
                on_progress(sum(finished), max(steps))
        return merge([part.result() for part in self._parts])


class Pool:
    """Implements `Runner`."""

    plays_meanwhile = True

    def __init__(self, plans: Callable[[], bytes], settings: Settings, connect: Callable[[], Link]) -> None:
        self._draw_plans, self._plans = plans, plans()
        self._supervisors = [Supervisor(connect, settings.worker_timeout) for _ in range(settings.workers)]

    def reconfigure(self) -> None:
        self._plans = self._draw_plans()

    def take(self, subject: Subject) -> Payload:
        return snapshot(subject)

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Replies:
        assert isinstance(payload, bytes)
        if on_step is not None:
            raise EvalError("`on_step` runs in this process only. Pass `policy_in_workers=False`, or `num_workers=0`.")
        count, replay = len(self._supervisors), list(job.replay.items())
        if replay:
            jobs = [replace(job, replay=dict(replay[position::count])) for position in range(min(count, len(replay)))]
        else:
            jobs = [replace(job, share=job.share.part(position, count)) for position in range(count)]
        return Replies(
            self._supervisors,
            [
                supervisor.submit(self._plans, payload, part)
                for supervisor, part in zip(self._supervisors, jobs, strict=False)
            ],
        )

    def close(self) -> None:
        supervisors, self._supervisors = self._supervisors, []
        for supervisor in supervisors:
            supervisor.begin_closing()
        for supervisor in supervisors:
            supervisor.finish_closing()
