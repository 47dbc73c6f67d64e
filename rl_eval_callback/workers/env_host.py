"""A worker that only steps envs. It holds some of the batch's rows, and answers the requests of `RemoteEnvs`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, LocalEnvs
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks
from rl_eval_callback.results import Ending
from rl_eval_callback.rollout.observers import Progress
from rl_eval_callback.rollout.providers import LocalProvider, Request
from rl_eval_callback.rollout.success import end_successes, success_keys
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.workers.blueprint import Sources
from rl_eval_callback.workers.host import Host

FACTS = (
    *("kind", "rows", "action_space", "step_limit", "independent", "may_reset_within_step"),
    *("seed", "can_build", "is_seeded", "layout", "rows_are_alike"),
)


class Opened(NamedTuple):
    """What the loop has to know of a worker's envs."""

    facts: dict[str, Any]
    task: Task
    normalizes: bool
    numbers_its_rows: bool
    """Whether each row has an env of its own kind, so that the worker must keep the batch's numbering."""


class Frame(NamedTuple):
    """Some rows after a reset or a step. A batched env's first three parts hold all its rows."""

    observations: Tree
    infos: Any
    masks: Any
    rows: list[int]
    rewards: Tree
    ended: dict[int, Ending]
    records: dict[int, tuple[float | None, int | None]]


class HostedEnvs:
    """One task's envs."""

    def __init__(self, provider: LocalProvider, settings: Settings, heartbeat: Callable[[], None]) -> None:
        self._provider, self._settings, self._heartbeat, self._stack = provider, settings, heartbeat, ExitStack()
        self._checks = Checks()

    def open(self, request: Request, checks: Checks) -> Opened:
        checks.notes |= self._checks.notes  # Those of a try that was given up have yet to be told.
        self._checks, checks.heartbeat = checks, self._heartbeat
        envs, task, normalizes = self._provider.open(request, checks, self._stack)
        assert isinstance(envs, LocalEnvs)
        self._envs, self._step = envs, Step(None, None, np.zeros(envs.rows), np.zeros(envs.rows, np.int64), None)
        facts = {name: getattr(envs, name) for name in FACTS}
        return Opened(facts, task, normalizes, getattr(envs, "vector", envs) is not None)

    def reset(self, episodes: dict[int, int], cap: int, masks: bool) -> tuple[Frame, dict[int, float]]:
        """Also gives each row's time limit."""
        self._envs.cap = cap
        self._envs.reset(episodes, self._step)
        self._step.playing, self._step.ended = episodes, {}
        self._step.time[list(episodes)] = 0
        return self._frame(masks, []), {row: self._envs.time_limit(row) for row in episodes}

    def step(self, playing: dict[int, int], chunk: list[Actions], left: dict[int, int], masks: bool) -> list[Frame]:
        """One frame for each of the actions, until no row is playing. `left` gives the steps to each row's limit."""
        step, frames = self._step, []
        step.playing = playing
        for taken, actions in enumerate(chunk, 1):
            self._envs.step(actions, step)
            if self._settings.stop_on_success:  # Here too, or the rest of a chunk would be played past the end.
                end_successes(self._envs, success_keys(self._settings), step)
            step.time[list(playing)] += 1
            over = [row for row in playing if row in step.ended or taken >= left[row]]
            frames.append(self._frame(masks, over))
            if actions is not chunk[-1]:  # The env may write into it at its next step.
                frames[-1] = frames[-1]._replace(
                    observations=trees.owned(frames[-1].observations), infos=trees.owned(frames[-1].infos)
                )
            for row in over:
                del playing[row]
            if not playing:
                break
            self._heartbeat()
        return frames

    def ask(self, method: str, row: int) -> Any:
        return getattr(self._envs, method)(row)

    def finish(self, steps: int) -> tuple[dict[str, str], bool]:
        """The notes of its checks, and whether the env has turned out to be seeded."""
        self._provider.finish(steps, self._checks)
        return self._checks.notes, self._envs.is_seeded

    def release(self) -> None:
        self._stack.close()

    def close(self) -> None:
        self._stack.close()
        self._provider.close()

    def _frame(self, wants_masks: bool, over: list[int]) -> Frame:
        envs, step, rows = self._envs, self._step, list(self._step.playing)
        parts = envs.observe(), step.info, envs.masks(step) if wants_masks else None
        observations, infos, masks = (trees.take(part, rows) for part in parts) if envs.independent else parts
        records = {row: envs.finish_episode(row) for row in over}
        return Frame(observations, infos, masks, rows, step.reward[rows], dict(step.ended), records)


class EnvHost(Host):
    def __init__(self, send: Callable[[bytes], object]) -> None:
        super().__init__(send)
        self._tasks: dict[str | None, HostedEnvs] = {}

    def use(self, sources: Sources) -> None:
        heartbeat = Progress(self.heartbeat).heartbeat
        self._tasks = {
            name: HostedEnvs(provider, sources[name].settings, heartbeat) for name, provider in self.providers.items()
        }

    def call(self, task: str | None, method: str, *arguments: object) -> Any:
        return getattr(self._tasks[task], method)(*arguments)

    def close(self) -> None:
        for hosted in self._tasks.values():
            hosted.close()
