"""Record `trajectories`: what episode functions get, with each step's next observation and the episode's ending."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.envs.info import final_observation
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.results import Episode
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.rollout.tracks import (
    HIDDEN_REWARD,
    Entry,
    Path,
    Tracks,
    adds_up,
    entries_of_row,
    is_ended_by_env,
    tensordict_of,
)
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.trees import Array, Tree

_LAST_OBSERVATION_LOST = (
    "The env may reset a row within the step that ends its episode, and does not give the last observation in "
    "info['final_obs']. So the last `next_observation` of such a trajectory repeats the observation before it. Put it "
    "there, or if the env resets only at the next step, say so in its metadata['autoreset_mode']."
)


class Trajectory(NamedTuple):
    """One episode in NumPy, as it travels between processes. Its observations are one more than its steps."""

    values: dict[Path, Array]
    terminated: bool

    def tensordict(self) -> Any:
        steps = len(self.values["reward",])
        values = {path: each[:steps] for path, each in self.values.items()}
        for (name, *keys), each in self.values.items():
            if name == "observation":
                values["next_observation", *keys] = each[1:].copy()  # So that a write to one leaves the other alone.
        is_last = np.arange(steps) == steps - 1
        values["terminated",], values["truncated",] = is_last & self.terminated, is_last & (not self.terminated)
        return tensordict_of(values)


class Trajectories(Observer):
    """Takes each episode out of the tracks as it ends."""

    def __init__(self, envs: EnvBatch, tracks: Tracks, episodes: Mapping[int, Episode], checks: Checks) -> None:
        self._envs, self._tracks, self._episodes, self._checks = envs, tracks, episodes, checks
        self.finished: dict[int, Trajectory] = {}

    def observe(self, step: Step) -> None:
        if not step.ended:
            return
        with kept_generators():  # A vector wrapper may add noise, and a plain evaluation does not make this call.
            observations = self._envs.observe()
        for row, how in step.ended.items():
            position, steps = step.playing[row], step.time.item(row)
            self._tracks.record(self._last_observation(step, row, observations), step.time)
            values = self._tracks.values(row, steps, observations=steps + 1)
            if not adds_up(values["reward",], self._episodes[position].reward):
                raise EvalError(HIDDEN_REWARD.format("`trajectories` cannot hold"))
            self.finished[position] = Trajectory(values, how == "terminated")

    def _last_observation(self, step: Step, row: int, observations: Tree) -> Iterator[Entry]:
        if self._envs.may_reset_within_step and is_ended_by_env(step, row):
            if (last := final_observation(step.info, row)) is not None:
                return entries_of_row("observation", trees.stack([last]), row)
            self._checks.note(_LAST_OBSERVATION_LOST)
            return self._tracks.entries_at("observation", row, step.time.item(row) - 1)
        return entries_of_row("observation", trees.take(observations, [row]), row)
