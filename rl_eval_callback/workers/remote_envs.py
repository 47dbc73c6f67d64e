"""An env batch whose rows live in workers. The policy stays in this process, and the loop is the usual one."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, stacked_masks
from rl_eval_callback.envs.info import BatchInfo, Column
from rl_eval_callback.envs.joined import JoinedEnvs
from rl_eval_callback.envs.task import Training
from rl_eval_callback.errors import Checks
from rl_eval_callback.normalizers.protocol import AppliedElsewhere, EnvStatistics
from rl_eval_callback.rollout.providers import Ready, Request
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree
from rl_eval_callback.workers.channel import Reply
from rl_eval_callback.workers.env_host import Frame, Opened
from rl_eval_callback.workers.supervisor import Supervisor


class RemoteProvider:
    """Implements `EnvProvider`."""

    def __init__(self, pool: Supervisor, task: str | None) -> None:
        self._pool, self._task = pool, task
        self._workers = 1

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        pool, normalizer = self._pool, request.normalizer
        normalizer = normalizer if isinstance(normalizer, EnvStatistics | None) else AppliedElsewhere()
        request = request._replace(normalizer=normalizer, training=Training(request.training.tasks))
        pool.while_waiting, own_checks = checks.heartbeat, Checks(checks.skipped, checks.refuses)
        stack.callback(lambda: self._tell_all("release") if pool.is_ready else None)
        replies = self._tell_all("open", request, own_checks)
        opened: Opened = replies[0]()
        # A batched env is one piece.
        self._workers = min(pool.size, opened.facts["rows"]) if opened.facts["independent"] else 1
        replies += [
            pool.ask(each, "call", self._task, "open", request, own_checks)
            for each in range(len(replies), self._workers)
        ]
        for reply in replies:
            reply()
        self._envs = RemoteEnvs(pool, self._task, self._workers, opened)
        return Ready(self._envs, opened.task, opened.normalizes)

    def finish(self, steps: int, checks: Checks) -> None:
        for reply in self._tell_all("finish", steps // self._workers):
            notes, is_seeded = reply()
            checks.notes |= notes
            self._envs.is_seeded &= is_seeded

    def close(self) -> None:
        if self._pool.is_ready:
            for reply in self._tell_all("close"):
                reply()

    def abandon(self) -> None:
        self._pool.kill()

    def _tell_all(self, method: str, *arguments: object) -> list[Reply]:
        return [self._pool.ask(worker, "call", self._task, method, *arguments) for worker in range(self._workers)]


class RemoteEnvs(JoinedEnvs):
    can_build = is_seeded = True

    def __init__(self, pool: Supervisor, task: str | None, workers: int, opened: Opened) -> None:
        vars(self).update(opened.facts)
        self._pool, self._task = pool, task
        self._homes = [
            (_home(row, workers), row if opened.numbers_its_rows else row // workers) for row in range(self.rows)
        ]
        """Each row's worker, and its number there."""
        self._rows_of = [
            [row for row, (home, _) in enumerate(self._homes) if home == worker or opened.numbers_its_rows]
            for worker in range(workers)
        ]
        self._observations: Any = None
        self._masks: Any = [None] * self.rows
        self._done = np.zeros(self.rows, bool)
        self._time_limits: dict[int, float] = {}
        self._records: dict[int, tuple[float | None, int | None]] = {}
        self._sent: dict[int, list[tuple[int, Reply]]] = {}
        self._arrived: dict[int, list[tuple[int, deque[Frame]]]] = {}
        """Both by the `id` of the step that they belong to, since two sets of rows may take turns."""

    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        parts = self._by_worker(episodes).items()
        for worker, reply in [
            (each, self._ask(each, "reset", part, self.cap, self.wants_masks)) for each, part in parts
        ]:
            frame, limits = reply()
            self._take(worker, frame, step)
            self._time_limits |= {self._rows_of[worker][row]: limit for row, limit in limits.items()}

    def observe(self) -> Tree:
        return self._observations

    def masks(self, step: Step) -> Array | None:
        if not self.independent:
            return self._masks
        # A finished row may have no legal action left.
        return stacked_masks([self._masks[row] if row in step.playing else None for row in range(self.rows)])

    def send(self, actions: Actions, step: Step) -> bool:
        if any(frames for _, frames in self._arrived.get(id(step), ())):
            return False
        chunk = [
            trees.map_leaves(trees.to_numpy, each[:2]) for each in (actions, *(() if self.films else actions.ahead))
        ]
        self._sent[id(step)], times = [], step.time.tolist()
        for worker, playing in self._by_worker(step.playing).items():
            rows = self._rows_of[worker]
            own = [Actions(*trees.take(each, rows)) for each in chunk]
            left = {number: self.last_step(rows[number]) - times[rows[number]] for number in playing}
            self._sent[id(step)].append((worker, self._ask(worker, "step", playing, own, left, self.wants_masks)))
        return True

    def step(self, actions: Actions, step: Step) -> None:
        if id(step) in self._sent:
            started = time.perf_counter()
            self._arrived[id(step)] = [(worker, deque(reply())) for worker, reply in self._sent.pop(id(step))]
            self.waited_s += time.perf_counter() - started
        self.begin_step(actions, step)
        for worker, frames in self._arrived[id(step)]:
            if frames:
                frame, rows = frames.popleft(), self._rows_of[worker]
                self._take(worker, frame, step)
                step.reward[[rows[row] for row in frame.rows]] = frame.rewards
                if not self.independent:
                    by_the_env = [row for row, how in frame.ended.items() if how != "succeeded"]
                    self._done = np.isin(range(self.rows), by_the_env)
                self.join_endings(step, frame.ended, rows)
                self._records |= {rows[row]: record for row, record in frame.records.items()}

    def column(self, step: Step, key: str, rows: Iterable[int], strict: bool = True) -> Column | None:
        if self.independent:
            return super().column(step, key, rows, strict)
        return BatchInfo(step.info, self._done, {}).column(key, rows, strict)

    def time_limit(self, row: int) -> float:
        return self._time_limits[row]

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        return self._records[row]

    def _ask(self, worker: int, method: str, *arguments: object) -> Reply:
        return self._pool.ask(worker, "call", self._task, method, *arguments)

    def ask_row(self, method: str, row: int) -> Any:
        worker, number = self._homes[row]
        return self._ask(worker, "ask", method, number)()

    def _by_worker(self, episodes: Mapping[int, int]) -> dict[int, dict[int, int]]:
        parts: dict[int, dict[int, int]] = {}
        for row, index in episodes.items():
            worker, number = self._homes[row]
            parts.setdefault(worker, {})[number] = index
        return parts

    def _take(self, worker: int, frame: Frame, step: Step) -> None:
        if not self.independent:
            self._observations, step.info, self._masks = frame[:3]
            return
        rows = [self._rows_of[worker][row] for row in frame.rows]
        self._observations = self.joined(self._observations, frame.observations, rows)
        step.info = self.joined(step.info, frame.infos, rows)
        if self.wants_masks:
            self._masks = self.joined(self._masks, [None] * len(rows) if frame.masks is None else frame.masks, rows)


def _home(row: int, workers: int) -> int:
    """By the sum of its digits, which spreads every run of rows, and also every second or fourth row."""
    return 0 if row == 0 or workers == 1 else (row + _home(row // workers, workers)) % workers
