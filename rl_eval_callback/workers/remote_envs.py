"""An env batch whose rows live in workers. The policy stays in this process, and the loop is the usual one."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.envs.info import BatchInfo, Column, column_of_rows
from rl_eval_callback.envs.singles import stacked
from rl_eval_callback.envs.task import Training
from rl_eval_callback.errors import Checks
from rl_eval_callback.normalizers.protocol import AppliedElsewhere, EnvStatistics
from rl_eval_callback.rollout.keeper import Ready, Request
from rl_eval_callback.settings import Settings
from rl_eval_callback.trees import Array, Tree
from rl_eval_callback.workers.env_host import Frame, Opened
from rl_eval_callback.workers.env_pool import EnvPool, Reply


class RemoteKeeper:
    """Implements `Keeper`."""

    def __init__(self, pool: EnvPool, task: str | None, settings: Settings) -> None:
        self._pool, self._task, self._settings = pool, task, settings
        self._workers = 1

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        pool, normalizer = self._pool, request.normalizer
        normalizer = normalizer if isinstance(normalizer, EnvStatistics | None) else AppliedElsewhere()
        request = request._replace(normalizer=normalizer, training=Training(request.training.tasks))
        pool.pulse, own_checks = checks.pulse, Checks(checks.skipped, checks.refuses)
        stack.callback(lambda: self._tell_all("release") if pool.is_running else None)
        replies = self._tell_all("open", request, own_checks)
        opened: Opened = replies[0].get()
        # A batched env is one piece.
        self._workers = min(pool.size, opened.facts["rows"]) if opened.facts["independent"] else 1
        replies += [
            pool.ask(each, self._task, "open", request, own_checks) for each in range(len(replies), self._workers)
        ]
        for reply in replies:
            reply.get()
        self._envs = RemoteEnvs(pool, self._task, self._workers, opened, self._settings.batched)
        return Ready(self._envs, opened.task, opened.normalizes)

    def finish(self, steps: int, checks: Checks) -> None:
        for reply in self._tell_all("finish", steps // self._workers):
            notes, is_seeded = reply.get()
            checks.notes |= notes
            self._envs.is_seeded &= is_seeded

    def close(self) -> None:
        for reply in self._tell_all("close") if self._pool.is_running else ():
            reply.get()

    def abandon(self) -> None:
        self._pool.kill()

    def _tell_all(self, method: str, *arguments: object) -> list[Reply]:
        return [self._pool.ask(worker, self._task, method, *arguments) for worker in range(self._workers)]


class RemoteEnvs(EnvBatch):
    can_build = is_seeded = True
    is_remote = True

    def __init__(self, pool: EnvPool, task: str | None, workers: int, opened: Opened, stacks: bool) -> None:
        vars(self).update(opened.facts)
        self._pool, self._task, self._stacks = pool, task, stacks
        self._homes = [
            (_home(row, workers), row if opened.numbers_its_rows else row // workers) for row in range(self.rows)
        ]
        """Each row's worker, and its number there."""
        self._rows_of = [
            [row for row, (home, _) in enumerate(self._homes) if home == worker or opened.numbers_its_rows]
            for worker in range(workers)
        ]
        self._observations: Any = None
        self._masks: Any = None
        self._done = np.zeros(self.rows, bool)
        self._time_limits: dict[int, float] = {}
        self._records: dict[int, tuple[float | None, int | None]] = {}
        self._sent: dict[int, list[tuple[int, Reply]]] = {}
        self._arrived: dict[int, list[tuple[int, deque[Frame]]]] = {}
        """Both by the `id` of the step that they belong to, since two sets of rows may take turns."""

    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        parts = self._by_worker(episodes).items()
        for worker, reply in [(each, self._ask(each, "reset", part, self.wants_masks)) for each, part in parts]:
            frame, limits = reply.get()
            self._take(worker, frame, step)
            self._time_limits |= {self._rows_of[worker][row]: limit for row, limit in limits.items()}

    def observe(self) -> Tree:
        if not self.independent:
            return self._observations
        return stacked(self._observations) if self._stacks else list(self._observations)

    def masks(self, step: Step) -> Array | None:
        if not self.independent or self._masks is None:
            return self._masks
        usable = self._masks[next(iter(step.playing))]  # A finished row may have no legal action left.
        return np.array([self._masks[row] if row in step.playing else usable for row in range(self.rows)])

    def send(self, actions: Actions, step: Step) -> bool:
        if any(frames for _, frames in self._arrived.get(id(step), ())):
            return False
        chunk = [
            trees.map_leaves(trees.to_numpy, each[:2]) for each in (actions, *(() if self.films else actions.ahead))
        ]
        self._sent[id(step)] = []
        for worker, playing in self._by_worker(step.playing).items():
            own = [Actions(*trees.take(each, self._rows_of[worker])) for each in chunk]
            self._sent[id(step)].append((worker, self._ask(worker, "step", playing, own, self.cap, self.wants_masks)))
        return True

    def step(self, actions: Actions, step: Step) -> None:
        if id(step) in self._sent:
            started = time.perf_counter()
            self._arrived[id(step)] = [(worker, deque(reply.get())) for worker, reply in self._sent.pop(id(step))]
            self.waited_s += time.perf_counter() - started
        step.action, step.unclipped = trees.map_leaves(trees.to_numpy, actions[:2])
        step.reward, step.ended = np.zeros(self.rows), {}
        for worker, frames in self._arrived[id(step)]:
            if frames:
                frame, rows = frames.popleft(), self._rows_of[worker]
                self._take(worker, frame, step)
                step.reward[[rows[row] for row in frame.rewards]] = list(frame.rewards.values())
                self._done = np.isin(range(self.rows), list(frame.ended)) if not self.independent else self._done
                step.ended |= {rows[row]: how for row, how in frame.ended.items()}
                self._records |= {rows[row]: record for row, record in frame.records.items()}

    def column(self, step: Step, key: str, rows: Iterable[int], strict: bool = True) -> Column | None:
        if self.independent:
            return column_of_rows(step.info, key, rows, strict)
        return BatchInfo(step.info, self._done, {}).column(key, rows, strict)

    def infos(self, step: Step, rows: Iterable[int]) -> list[Any]:
        return [step.info[row] for row in rows] if self.independent else [step.info]

    def time_limit(self, row: int) -> float:
        return self._time_limits[row]

    def own_record(self, row: int) -> tuple[float | None, int | None]:
        return self._records[row]

    def render(self, row: int) -> Any:
        return self._ask_row("render", row)

    def time_next_step(self, row: int) -> None:
        self._ask_row("time_next_step", row)

    def steps_per_second(self, row: int) -> float:
        return float(self._ask_row("steps_per_second", row))

    def _ask(self, worker: int, method: str, *arguments: object) -> Reply:
        return self._pool.ask(worker, self._task, method, *arguments)

    def _ask_row(self, method: str, row: int) -> Any:
        worker, number = self._homes[row]
        return self._ask(worker, "ask", method, number).get()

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
        self._observations = self._merged(self._observations, frame.observations, worker)
        step.info = self._merged(step.info, frame.infos, worker)
        self._masks = frame.masks and self._merged(self._masks, frame.masks, worker)

    def _merged(self, by_row: list[Any] | None, values: dict[int, Any], worker: int) -> list[Any]:
        """Idle rows repeat a real value, so that the policy never sees an impossible one."""
        by_row = by_row or [next(iter(values.values()))] * self.rows
        for number, value in values.items():
            by_row[self._rows_of[worker][number]] = value
        return by_row


def _home(row: int, workers: int) -> int:
    """By the sum of its digits, which spreads every run of rows, and also every second or fourth row."""
    return 0 if row == 0 or workers == 1 else (row + _home(row // workers, workers)) % workers
