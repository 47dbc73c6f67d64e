"""Rows of a batched env, played in rounds: one full reset, then each row's first episode."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from rl_eval_callback import trees
from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.columns import Arrays, InfoColumns
from rl_eval_callback.envs.layers import declared_limit, env_name
from rl_eval_callback.envs.protocol import (
    UNSEEDED,
    Actions,
    OnStep,
    Prepare,
    locate,
    non_finite_action,
    non_finite_reward,
)
from rl_eval_callback.envs.raw_reward import play_on_after_lost_lives
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError, blamed_on, quote
from rl_eval_callback.isolation.generators import seed_generators
from rl_eval_callback.results import Ending, Episode


class LockstepRows:
    """Implements `Rows`, with no loop over rows and one read from the device for each step."""

    independent = False

    def __init__(self, env: Any, adapt: Callable[[Any], Batch], source: EnvSource) -> None:
        self._adapt = adapt
        self._source = source
        self._settings = source.settings
        self._batch = adapt(env)
        self._rebuilds: bool | None = None
        self._unused = True
        self.env = env
        self.count = self._batch.count
        self.kind = f"{env_name(env)} as {self._batch.kind}"
        self.action_space = self._batch.action_space
        self.step_limit = declared_limit(env)
        self.notes: set[str] = set()
        self._cap = self._settings.step_cap(self.step_limit)

    @contextmanager
    def playing(self, prepare: Prepare, on_step: OnStep | None) -> Iterator[None]:
        self._prepare, self._on_step = prepare, on_step
        with ExitStack() as self._patches:
            self._enter()
            yield

    def start(self, episodes: Sequence[int]) -> None:
        seed = self._settings.seed + episodes[0]
        with blamed_on(f"The env's reset with seed {seed}"):
            self._observations, self._info = self._reset(seed)
        leaf = trees.first_leaf(self._observations)
        self._device = leaf.device if isinstance(leaf, torch.Tensor) else None
        arrays = self._arrays = Arrays(self.count, self._device)
        self._episodes = episodes
        self._clock = 0
        self._left = len(episodes)
        self._playing = arrays.of(np.arange(self.count) < len(episodes), "bool")
        self._returns = arrays.full(0, "float64")
        self._lengths = arrays.full(0, "int64")
        self._terminated = arrays.full(False, "bool")
        self._columns = InfoColumns(arrays, self._settings.info_keys)

    def observations(self) -> Any:
        return self._observations

    def masks(self) -> Any:
        info = self._info
        if isinstance(info, Mapping):
            mask = info.get("action_mask", None)
        else:
            mask = np.array([row["action_mask"] for row in info]) if all("action_mask" in row for row in info) else None
        mask = self._batch.masks() if mask is None else mask
        if mask is None:
            return None
        # A row that has finished may have no legal action left, which a masked policy cannot bear.
        mask = torch.as_tensor(mask).bool()
        idle = ~torch.as_tensor(self._playing, device=mask.device)
        return mask | idle.reshape(-1, *[1] * (mask.ndim - 1))

    def step(self, actions: Actions) -> Sequence[Episode]:
        self._clock += 1
        arrays, playing = self._arrays, self._playing
        values, evidence = trees.moved(actions.values, self._device), trees.moved(actions.evidence, arrays.device)
        try:
            self._observations, reward, terminated, truncated, self._info = self._batch.step(values)
            if self._on_step is not None:
                self._on_step(self._info)
        except EvalError:
            raise
        except Exception as error:
            self._refuse_non_finite(evidence, non_finite_action)
            first, last, seed = self._episodes[0], self._episodes[-1], self._settings.seed
            where = f"episodes {first} to {last} (seeds {seed + first} to {seed + last}), step {self._clock}"
            raise EvalError(f"Stepping the env in {where} raised {quote(error)}") from error
        terminated = arrays.of(terminated, "bool")
        done = terminated | arrays.of(truncated, "bool")
        self._returns = self._returns + arrays.xp.where(playing, arrays.of(reward, "float64"), 0.0)
        self._columns.add(self._info, playing, done)
        still_playing = playing & ~done
        # The one read from the device: the count of rows left, or NaN if an action or a reward was not finite.
        with np.errstate(invalid="ignore"):
            action_check = 0.0 if evidence is None else evidence.sum()
            left = float(still_playing.sum() + 0 * (self._returns.sum() + action_check))
        if math.isnan(left):
            self._refuse_non_finite(evidence, non_finite_action)
            self._refuse_non_finite(self._returns, non_finite_reward)
            left = float(still_playing.sum())
        capped = self._clock >= self._cap
        if left < self._left or capped:
            ending = playing if capped else playing & done
            self._lengths = arrays.xp.where(ending, self._clock, self._lengths)
            self._terminated = self._terminated | (ending & terminated)
            self._columns.finish(self._info, ending, done)
        self._playing, self._left = still_playing, int(left)
        return self._records() if capped or not left else ()

    def running(self) -> dict[int, int]:
        playing = self._playing.tolist() if self._clock < self._cap else []
        return {index: self._clock for index, alive in zip(self._episodes, playing, strict=False) if alive}

    def last_info(self) -> Any:
        return self._info if isinstance(self._info, Mapping) else self._info[0]

    def render(self, row: int) -> Any:
        return self._batch.render(row)

    def close(self) -> None:
        self._source.release(self.env)

    def _enter(self) -> None:
        self._prepare(self.env, self._patches)
        play_on_after_lost_lives(self.env, self._patches)
        self._batch.enter(self._patches)

    def _seeded_reset(self, seed: int) -> tuple[Any, Any]:
        seed_generators(seed)
        return self._batch.reset(seed)

    def _reset(self, seed: int) -> tuple[Any, Any]:
        if self._rebuilds is None:
            self._rebuilds = self._must_rebuild(seed)
        # The env that we were handed was built for the first round.
        if self._rebuilds and not (self._unused and seed == self._settings.seed):
            self._patches.close()
            self.close()
            self.env = self._source.build(seed)
            self._batch = self._adapt(self.env)
            self._enter()
        self._unused = False
        return self._seeded_reset(seed)

    def _must_rebuild(self, seed: int) -> bool:
        if not self._batch.ignores_seed:
            if self._batch.needs_rebuilding and self._source.owned:
                return True
            self._unused = False
            first = trees.copied(self._seeded_reset(seed)[0])
            if trees.same(first, self._seeded_reset(seed)[0]):
                return False
        if not self._source.takes("seed"):
            self.notes.add(UNSEEDED)
        return self._source.takes("seed")

    def _refuse_non_finite(self, values: Any, refusal: Callable[[str], EvalError]) -> None:
        if values is not None:
            finite = np.isfinite(trees.to_numpy(values)).reshape(self.count, -1).all(axis=1)
            for row in np.flatnonzero(~finite & trees.to_numpy(self._playing))[:1]:
                raise refusal(locate(self._episodes[row], self._settings.seed, self._clock))

    def _records(self) -> list[Episode]:
        episodes, seed, columns = self._episodes, self._settings.seed, self._columns
        endings: list[Ending] = [
            "capped" if playing else "terminated" if terminated else "truncated"
            for playing, terminated in zip(self._playing.tolist(), self._terminated.tolist(), strict=True)
        ]
        returns, lengths = self._batch.totals() or (self._returns.tolist(), self._lengths.tolist())
        fields = (returns, lengths, endings, columns.successes("last"), columns.values())
        return list(map(Episode, episodes, [seed + index for index in episodes], *fields, columns.successes("once")))
