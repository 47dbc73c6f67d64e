"""Long-lived workers that each play a shard of every evaluation, in the order of submission."""

import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import cast

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.rollout.observers import PROGRESS_INTERVAL_S, OnProgress, OnStep
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.rollout.retrying import until_settled
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.channel import Channel, Heartbeat, Worker, close_all
from rl_eval_callback.workers.protocol import Payload
from rl_eval_callback.workers.sharing import Shares
from rl_eval_callback.workers.snapshot import snapshot
from rl_eval_callback.workers.supervisor import Supervisor


class Lane:
    """A worker, and the thread that feeds it one job at a time."""

    def __init__(self, connect: Callable[[], Channel], timeout: float) -> None:
        self._supervisor = Supervisor(1, connect, timeout)
        self._supervisor.while_waiting = self._refuse_if_closed
        self._closing = threading.Event()
        self._finished: Heartbeat | None = None
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="rl-eval")
        self._thread.submit(self._supervisor.start)

    @property
    def progress(self) -> Heartbeat:
        return self._finished or self._supervisor.progress

    def submit(self, blueprint: bytes, snapshot: bytes, job: Job) -> futures.Future[Outcome]:
        return self._thread.submit(self._play, blueprint, snapshot, job)

    def give_up(self) -> None:
        self._closing.set()

    def release(self) -> list[Worker]:
        """After `give_up`: end the thread, and hand over its worker."""
        self._thread.shutdown()
        return self._supervisor.release()

    def _play(self, blueprint: bytes, snapshot: bytes, job: Job) -> Outcome:
        def attempt() -> Outcome:
            self._refuse_if_closed()
            return cast("Outcome", self._supervisor.ask(0, "play", snapshot, job, may_import=True)())

        self._refuse_if_closed()
        self._supervisor.begin_evaluation(blueprint)
        self._finished = None
        try:
            outcome = until_settled(attempt)
        except Exception:
            self._supervisor.kill_unless_usable()
            raise
        self._finished = Heartbeat(len(outcome.episodes))
        return outcome

    def _refuse_if_closed(self) -> None:
        if self._closing.is_set() or not threading.main_thread().is_alive():
            raise EvalError("The evaluator was closed.")


class Replies:
    """Implements `Pending`."""

    def __init__(self, lanes: list[Lane], parts: list[futures.Future[Outcome]], shares: Shares | None) -> None:
        """`shares` is told what each worker has played."""
        self._lanes, self._parts, self._shares = lanes, parts, shares

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def result(self, on_progress: OnProgress | None) -> Outcome:
        waiting = set(self._parts)
        while waiting:
            done, waiting = futures.wait(waiting, PROGRESS_INTERVAL_S, futures.FIRST_COMPLETED)
            for part in done:
                part.result()  # A failure does not wait for the other workers.
            if waiting and on_progress is not None:
                finished, steps = zip(*(lane.progress for lane in self._lanes), strict=True)
                on_progress(sum(finished), max(steps))
        parts = [part.result() for part in self._parts]
        if self._shares is not None:
            self._shares.learn(parts)
        return merge(parts)


class Pool:
    """Implements `Runner`."""

    plays_meanwhile = True

    def __init__(self, blueprint: Callable[[], bytes], settings: Settings, connect: Callable[[], Channel]) -> None:
        self._blueprint = blueprint
        self._lanes = [Lane(connect, settings.worker_timeout) for _ in range(settings.workers)]
        self._shares = Shares(settings.workers, settings.total_episodes)

    def take(self, agent: Agent) -> Payload:
        return snapshot(agent)

    def submit(self, payload: Payload, job: Job, on_step: OnStep | None = None) -> Replies:
        assert isinstance(payload, bytes)
        if on_step is not None:
            raise EvalError("`on_step` runs in this process only. Pass `policy_in_workers=False`, or `num_workers=0`.")
        blueprint, count, replay = self._blueprint(), len(self._lanes), list(job.replay.items())
        if replay:
            jobs = [replace(job, replay=dict(replay[position::count])) for position in range(min(count, len(replay)))]
        else:
            jobs = [replace(job, shard=shard, may_move=count > 1) for shard in self._shares.of(job.shard)]
        return Replies(
            self._lanes,
            [lane.submit(blueprint, payload, part) for lane, part in zip(self._lanes, jobs, strict=False)],
            None if replay or job.only_checks else self._shares,
        )

    def close(self) -> None:
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            lane.give_up()
        close_all([worker for lane in lanes for worker in lane.release()])
