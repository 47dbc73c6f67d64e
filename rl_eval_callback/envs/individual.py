"""Rows that are single envs in our own hands. A finished env is never stepped."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.envs.info import Tally, success_in
from rl_eval_callback.envs.layers import declared_limit, env_name
from rl_eval_callback.envs.protocol import Actions, OnStep, Prepare, locate, non_finite_action, non_finite_reward
from rl_eval_callback.envs.raw_reward import raw_layer
from rl_eval_callback.envs.seats import LONGEST_REPLAY, Seat, Seats
from rl_eval_callback.errors import EvalError, blamed_on, quote
from rl_eval_callback.results import Ending, Episode
from rl_eval_callback.settings import Settings

Transform = Callable[[Any], Any]


class _Playing(NamedTuple):
    number: int
    seat: Seat
    started: int
    deadline: float
    tally: Tally


class IndividualRows:
    """Implements `Rows`. If the envs came out of `vector`, its wrappers' batch transforms are applied around them."""

    independent = True

    def __init__(
        self,
        seats: Seats,
        settings: Settings,
        vector: Any = None,
        observation_transforms: Sequence[Transform] = (),
        action_transforms: Sequence[Transform] = (),
        action_space: Any = None,
    ) -> None:
        sample = seats.envs[0]
        self.env = sample if vector is None else vector
        self.count = len(seats.envs)
        self.kind = f"{env_name(sample)} as single envs" + (", raw reward" if raw_layer(sample) else "")
        self.action_space = sample.action_space if action_space is None else action_space
        limits = [declared_limit(env) for env in seats.envs if env is not None]
        self.step_limit = max(filter(None, limits), default=None)
        self.notes = seats.notes
        self.close_also: Callable[[], object] | None = None
        self._seats = seats
        self._settings = settings
        self._vector = vector
        self._observation_transforms = observation_transforms
        self._action_transforms = action_transforms
        self._cap = settings.step_cap(self.step_limit)
        self._reads_every_info = any(how != "last" for how in settings.info_keys.values())

    @contextmanager
    def playing(self, prepare: Prepare, on_step: OnStep | None) -> Iterator[None]:
        self._on_step = on_step
        self._clock = 0
        self._next_deadline = math.inf
        self._steps: dict[int, Callable[[Any], Any]] = {}
        self._episodes: dict[int, _Playing] = {}
        self._observations: Any = None
        self._infos: list[Any] = [None] * self.count
        self._masks: list[Any] = [None] * self.count
        self._returns = [0.0] * self.count
        with ExitStack() as stack:
            if self._vector is not None:
                prepare(self._vector, stack)
            stack.callback(self._seats.end)
            self._seats.begin(prepare)
            yield
            self._seats.check_seed()

    def start(self, episodes: Sequence[int]) -> None:
        first_seed = self._settings.seed
        for index in episodes:
            row = index % self.count
            with blamed_on(f"The env's reset for episode {index} (seed {first_seed + index})"):
                seat, observation, self._infos[row] = self._seats.start(row, first_seed + index, first_seed)
            if self._observations is None:
                # Idle rows repeat a real observation, so that the policy never sees an impossible one.
                copies = [observation] * self.count
                self._observations = np.array(copies) if _is_float_or_image(observation) else copies
            self._observations[row] = observation
            self._returns[row] = 0.0
            self._steps[row] = seat.step
            deadline = self._clock + min(seat.limit, self._cap)
            self._episodes[row] = _Playing(index, seat, self._clock, deadline, Tally(self._settings.info_keys))
            self._next_deadline = min(self._next_deadline, deadline)

    def observations(self) -> Any:
        batch = self._observations
        if type(batch) is list:
            batch = trees.stack(batch)
        for transform in self._observation_transforms:
            batch = transform(trees.copied(batch))  # Some write into their input.
        return batch

    def masks(self) -> Any:
        for row, episode in self._episodes.items():
            mask = self._infos[row].get("action_mask")
            if mask is None and episode.seat.env.has_wrapper_attr("action_masks"):
                mask = episode.seat.env.get_wrapper_attr("action_masks")()
            if mask is None:
                return None
            self._masks[row] = mask
        return np.array([mask if own is None else own for own in self._masks], dtype=bool)

    def step(self, actions: Actions) -> Sequence[Episode]:
        self._clock += 1
        by_row = self._split(actions)
        if self._seats.recording:
            self._seats.record_actions(by_row)
        observations, returns, infos, on_step = self._observations, self._returns, self._infos, self._on_step
        reads_every_info = self._reads_every_info
        ended: dict[int, Ending] = {}
        try:
            for row, step in self._steps.items():
                observations[row], reward, terminated, truncated, info = step(by_row[row])
                returns[row] += float(reward)
                infos[row] = info
                if info and (reads_every_info or "success" in info or "is_success" in info):
                    self._episodes[row].tally.add(info)
                if terminated or truncated:
                    ended[row] = "terminated" if terminated else "truncated"
                if on_step is not None:
                    on_step(info)
        except EvalError:
            raise
        except Exception as error:
            raise EvalError(f"Stepping the env in {self._locate(row)} raised {quote(error)}") from error
        if not math.isfinite(sum(returns)):
            self._refuse_non_finite(returns, non_finite_reward)
        if self._clock >= self._next_deadline:
            self._end_overdue(ended)
        for row in list(self._seats.recording):
            if row in ended or len(self._seats.recording[row].actions) == LONGEST_REPLAY:
                self._seats.stop_recording(row, returns[row], observations[row])
        return [self._finish(row, how) for row, how in ended.items()] if ended else ()

    def running(self) -> dict[int, int]:
        return {episode.number: self._clock - episode.started for episode in self._episodes.values()}

    def last_info(self) -> Any:
        return next((info for info in self._infos if info), None)

    def render(self, row: int) -> Any:
        return self._seats.envs[row].render()

    def close(self) -> None:
        self._seats.close()
        if self.close_also is not None:
            self.close_also()

    def _split(self, actions: Actions) -> Sequence[Any]:
        if actions.evidence is not None:
            evidence = trees.to_numpy(actions.evidence)
            if not math.isfinite(sum(evidence.ravel().tolist()) if evidence.size <= 256 else evidence.sum()):
                self._refuse_non_finite(evidence, non_finite_action)
        batch = trees.map_leaves(trees.to_numpy, actions.values)
        for transform in self._action_transforms:
            batch = transform(batch)
        return _rows_of(batch)

    def _refuse_non_finite(self, values: Any, refusal: Callable[[str], EvalError]) -> None:
        for row in self._episodes:
            if not np.isfinite(values[row]).all():
                raise refusal(self._locate(row))

    def _end_overdue(self, ended: dict[int, Ending]) -> None:
        for row, episode in self._episodes.items():
            if episode.deadline <= self._clock:
                ended.setdefault(row, "truncated" if episode.seat.limit <= self._cap else "capped")
        waiting = (episode.deadline for row, episode in self._episodes.items() if row not in ended)
        self._next_deadline = min(waiting, default=math.inf)

    def _finish(self, row: int, how: Ending) -> Episode:
        del self._steps[row]
        episode = self._episodes.pop(row)
        info, whole = self._infos[row] or {}, episode.seat.whole
        return Episode(
            index=episode.number,
            seed=self._settings.seed + episode.number,
            reward=self._returns[row],
            length=whole.length if whole and whole.length else self._clock - episode.started,
            ended=how,
            success=success_in(info),
            info=episode.tally.values(info),
            success_once=episode.tally.success_once,
        )

    def _locate(self, row: int) -> str:
        episode = self._episodes[row]
        return locate(episode.number, self._settings.seed, self._clock - episode.started)


def _is_float_or_image(observation: Any) -> bool:
    """Safe to write into one array. An env that resets to integers may step to floats."""
    return isinstance(observation, np.ndarray) and (observation.dtype.kind == "f" or observation.dtype == np.uint8)


def _rows_of(batch: Any) -> Sequence[Any]:
    if isinstance(batch, np.ndarray):
        return list(batch)
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(_rows_of, batch.values()), strict=True)]
    return list(zip(*map(_rows_of, batch), strict=True))
