"""Tasks that have too few episodes to fill a batch share one. Each of their episodes has a row of its own in it.

The batch's size and each episode's row follow from the settings alone. So it does not matter to any bit which of the
tasks a worker plays.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch, stacked_masks
from rl_eval_callback.envs.joined import JoinedEnvs
from rl_eval_callback.errors import Checks, named_task
from rl_eval_callback.rollout.providers import EnvProvider, Ready, Request
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree


@dataclass(eq=False)
class SharingTask:
    """One task, and the rows that its episodes have in the batch."""

    name: str
    provider: EnvProvider
    settings: Settings
    rows: range


class CannotShare(BaseException):
    """Raised when a shared batch has to end before `member`. Those `played_apart` can never share a batch."""

    def __init__(self, member: SharingTask, played_apart: Iterable[SharingTask] = ()) -> None:
        self.member, self.played_apart = member, played_apart


class SharedProvider:
    """The `EnvProvider` of a shared batch, for those of a group's members that are `playing`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.playing: list[SharingTask] = []

    def open(self, request: Request, checks: Checks, stack: ExitStack) -> Ready:
        ready: dict[SharingTask, Ready] = {}
        for member in self.playing:
            first = min(max(request.first_episode - member.rows.start, 0), len(member.rows) - 1)
            with named_task(member.name):
                own = ready[member] = member.provider.open(request._replace(first_episode=first), checks, stack)
            leader = ready[self.playing[0]]
            if not own.envs.independent or own.envs.rows != len(member.rows):
                raise CannotShare(member, [member])
            if _spaces(own) != _spaces(leader):
                raise CannotShare(member)
        return leader._replace(envs=SharedBatch({member: each.envs for member, each in ready.items()}, self._rows))

    def finish(self, steps: int, checks: Checks) -> None:
        for member in self.playing:
            with named_task(member.name):
                member.provider.finish(steps // len(self.playing), checks)

    def close(self) -> None:
        for member in self.playing:
            member.provider.close()

    def abandon(self) -> None:
        for member in self.playing:
            member.provider.abandon()


class SharedBatch(JoinedEnvs):
    independent = True

    def __init__(self, parts: Mapping[SharingTask, EnvBatch], rows: int) -> None:
        self._parts, self.rows, (first, *_) = parts, rows, parts.values()
        self.kind, self.action_space = first.kind, first.action_space
        self.step_limit, self.seed = first.step_limit, first.seed
        self.can_build = all(envs.can_build for envs in parts.values())
        self._members = {row: member for member in parts for row in member.rows}
        self._steps = {each: Step(None, None, np.zeros(len(each.rows)), None, None) for each in parts}
        self._started: list[SharingTask] = []

    @property
    def is_seeded(self) -> bool:  # type: ignore[override]
        return all(envs.is_seeded for envs in self._parts.values())

    def identify(self, position: int) -> tuple[str | None, int]:
        member = self._members.get(position) or next(iter(self._parts))
        return member.name, position - member.rows.start

    def require_one_task(self) -> None:
        raise CannotShare(next(iter(self._parts)), self._parts)

    def cap_of(self, row: int) -> int:
        return self._parts[self._members[row]].cap

    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        self._started = list(dict.fromkeys(self._members[row] for row in episodes))
        for member in self._started:
            envs, own = self._parts[member], self._steps[member]
            envs.cap = member.settings.step_cap(envs.step_limit)
            envs.wants_masks, envs.films = self.wants_masks, self.films
            with named_task(member.name):
                envs.reset(_own_rows(member, episodes), own)
            if _may_name_its_task(envs.observe()):
                self.require_one_task()
        # The rows of the other members repeat the first row in play.
        in_play = {row for member in self._started for row in member.rows}
        step.task = [self.identify(row if row in in_play else min(episodes))[0] for row in range(self.rows)]
        step.info = None
        for member in self._started:
            step.info = self.joined(step.info, self._steps[member].info, member.rows)

    def observe(self) -> Tree:
        batch = None
        for member in self._started:
            batch = self.joined(batch, self._parts[member].observe(), member.rows)
        return batch

    def masks(self, step: Step) -> Array | None:
        masks: dict[int, Array] = {}
        for member, own in self._update_members(step):
            if (mask := self._parts[member].masks(own)) is not None:
                masks |= zip(member.rows, mask, strict=True)
        return stacked_masks([masks.get(row) for row in range(self.rows)])

    def send(self, actions: Actions, step: Step) -> bool:
        self._sent = [(member, own, _actions_of(actions, member.rows)) for member, own in self._update_members(step)]
        for member, own, part in self._sent:
            self._parts[member].send(part, own)
        return False

    def step(self, actions: Actions, step: Step) -> None:
        self.begin_step(actions, step)
        for member, own, part in self._sent:
            with named_task(member.name):
                self._parts[member].step(part, own)
            rows = slice(member.rows.start, member.rows.stop)
            step.reward[rows], step.info[rows] = own.reward, own.info
            self.join_endings(step, own.ended, member.rows)

    def time_limit(self, row: int) -> float:
        return self.ask_row("time_limit", row)  # type: ignore[no-any-return]

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        return self.ask_row("finish_episode", row)  # type: ignore[no-any-return]

    def ask_row(self, method: str, row: int) -> Any:
        member = self._members[row]
        with named_task(member.name):
            return getattr(self._parts[member], method)(row - member.rows.start)

    def _update_members(self, step: Step) -> Iterator[tuple[SharingTask, Step]]:
        for member in self._started:
            own = self._steps[member]
            own.playing, own.time = _own_rows(member, step.playing), step.time[member.rows.start : member.rows.stop]
            if own.playing:
                yield member, own


def _spaces(ready: Ready) -> tuple[object, ...]:
    """What must be equal for two tasks' rows to be given to the policy together."""
    return ready.envs.action_space, ready.envs.layout, ready.normalizes


def _may_name_its_task(observations: Tree) -> bool:
    """Whether the observations hold text or whole numbers, which may name a task.

    We cannot make such values up, so no check would see a policy take the first row's for all rows.
    """
    if isinstance(observations, Mapping):
        return any(map(_may_name_its_task, observations.values()))
    if isinstance(observations, tuple):
        return any(map(_may_name_its_task, observations))
    is_array = isinstance(observations, np.ndarray)
    return not (is_array and (trees.is_float(observations) or observations.dtype == np.uint8))


def _own_rows(member: SharingTask, rows: Iterable[int]) -> dict[int, int]:
    return {row - member.rows.start: row - member.rows.start for row in rows if row in member.rows}


def _actions_of(actions: Actions, rows: range) -> Actions:
    values, floats = trees.take(actions[:2], slice(rows.start, rows.stop))
    return Actions(values, floats, tuple(_actions_of(each._replace(ahead=()), rows) for each in actions.ahead))
