"""The observer that calls `episode_metrics` and a `success` function, each on a TensorDict of one episode.

Large values, such as images, are recorded only if a function reads them. Until one does, a stand-in takes their place;
the first use of it starts the evaluation over, and from then on they are recorded.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import EvalError, StartOver, quote
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.private_copy import Original, PrivateCopy
from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.results import Episode
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.rollout.tracks import Entry, Path, Track, entries_of, info_entries
from rl_eval_callback.settings import EpisodeFunction
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.trees import Array

_LARGE_BYTES_A_STEP = 2**14
_ASKS_FOR_NO_VALUES = frozenset({"__get__", "size", "dim", "__len__", "numel", "is_floating_point"})


class _Unrecorded(torch.Tensor):
    """Has the shape of the values, and takes no memory."""

    on_use: Callable[[], NoReturn]

    @classmethod
    def of(cls, row: Array, length: int, on_use: Callable[[], NoReturn]) -> "_Unrecorded":
        tensor = torch.from_numpy(np.zeros((), row.dtype)).expand(length, *row.shape).as_subclass(cls)
        tensor.on_use = on_use
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            answer = function(*args, **kwargs or {}) if function.__name__ in _ASKS_FOR_NO_VALUES else torch.empty(0)
        if isinstance(answer, torch.Tensor):
            next(leaf for _, leaf in trees.leaves((args, kwargs)) if isinstance(leaf, cls)).on_use()
        return answer


def copy_of_functions(agent: Agent, isolation: Isolation, needs: Needs) -> PrivateCopy:
    """They may run other networks, and so get a private copy too."""
    functions = dict(agent.episode_metrics), agent.success
    return PrivateCopy(Original({"function": functions}, (), isolation, needs))


class EpisodeFunctions(Observer):
    def __init__(self, copy: PrivateCopy, episodes: Mapping[int, Episode], read: set[Path] | None) -> None:
        """`read` holds the large values that are known to be read, and is added to. None records them all."""
        self._copy, self._episodes, self._read = copy, episodes, read
        self._metrics, self._success = copy.roots["function"]
        self._tracks: dict[Path, Track] = {}
        self._left_out: dict[Path, Array] = {}

    def before_act(self, step: Step) -> None:
        self._record(entries_of("observation", step.observation, step), step.time)

    def observe(self, step: Step) -> None:
        entries = (*entries_of("action", step.action, step), *entries_of("reward", step.reward, step))
        self._record((*entries, *info_entries(step)), step.time - 1)
        if not step.ended:
            return
        # The functions may run networks and normalizers, in the middle of the other rows' episodes.
        copy = self._copy
        with kept_generators():
            for row in step.ended:
                episode = self._episodes[step.playing[row]]
                self._measure(episode, self._values(row, step.time.item(row), episode))
                changes = copy.journal.note_changes()
                copy.logs.update(filter(copy.may_be_users_log, changes))
                copy.journal.rewind(place for place in changes if place not in copy.logs)

    def _record(self, entries: Iterable[Entry], times: Array) -> None:
        for path, rows, values in entries:
            if path not in self._tracks and path not in self._left_out:
                is_large = values[0].nbytes * len(times) > _LARGE_BYTES_A_STEP and path[0] != "reward"
                if is_large and self._read is not None and path not in self._read:
                    self._left_out[path] = values[0]
                else:
                    self._tracks[path] = Track(len(times), values)
            if path in self._tracks:
                self._tracks[path].put(rows, times[rows], values)

    def _values(self, row: int, length: int, episode: Episode) -> dict[Path, torch.Tensor]:
        tracks = {path: track for path, track in self._tracks.items() if track.reported[row]}
        values = {path: torch.from_numpy(track.pop(row, length)) for path, track in tracks.items()}
        for path, example in self._left_out.items():
            values[path] = _Unrecorded.of(example, length, partial(self._ask_for, path))
        rewards = values["reward",]
        if not math.isclose(rewards.sum(), episode.reward, rel_tol=1e-5, abs_tol=1e-5 * float(rewards.abs().sum())):
            values["reward",] = _Unrecorded.of(np.float64(0), length, _refuse_hidden_reward)
        return values

    def _ask_for(self, path: Path) -> NoReturn:
        assert self._read is not None
        self._read.add(path)
        raise StartOver(f"{'.'.join(path)} was not recorded, since no function read it while it ran.")

    def _measure(self, episode: Episode, values: dict[Path, torch.Tensor]) -> None:
        for name, function in self._metrics.items():
            setting = f"episode_metrics[{name!r}]"
            answer = self._call(setting, function, episode, values)
            if answer is not None and answer.size != 1:
                raise EvalError(f"`{setting}` must give one number for an episode, but gave {answer.size}.")
            if answer is not None:
                episode.info[name] = answer.item()
        if self._success is not None:
            flags = self._call("success", self._success, episode, values)
            if flags is None or flags.size not in (1, len(values["reward",])) or not np.isin(flags, (0, 1)).all():
                raise EvalError(f"`success` must give true or false, for the episode or each step, but gave {flags}.")
            episode.success, episode.success_once = bool(flags[-1]), bool(flags.any())

    def _call(
        self, setting: str, function: EpisodeFunction, episode: Episode, values: dict[Path, torch.Tensor]
    ) -> Array | None:
        self._copy.seed(episode.seed)
        try:
            answer = function(_tensordict(values))
            numbers = trees.flat_values(answer)
        except (EvalError, StartOver):
            raise
        except Exception as error:
            self._copy.take_the_blame(error)
            self._start_over_if_asked()
            keys = f" The episode has {', '.join(map('.'.join, values))}." if isinstance(error, KeyError) else ""
            raise EvalError(f"`{setting}` raised {quote(error)} (episode with seed {episode.seed}).{keys}") from error
        self._start_over_if_asked()
        if answer is not None and not numbers.size:
            raise EvalError(f"`{setting}` must give a number, but gave {answer!r}.")
        return None if answer is None else numbers

    def _start_over_if_asked(self) -> None:
        """The function may have caught what the stand-in raised."""
        if self._read and not self._read.isdisjoint(self._left_out):
            raise StartOver


def _tensordict(values: dict[Path, torch.Tensor]) -> Any:
    """With copies, since a function may write to them. Info values are also at the top level, where names allow."""
    from tensordict import TensorDict

    own = {path: each if isinstance(each, _Unrecorded) else each.clone() for path, each in values.items()}
    names = {path[0] for path in own}
    aliases = {path[1:]: each for path, each in own.items() if path[0] == "info" and path[1] not in names}
    return TensorDict(own | aliases, batch_size=[len(own["reward",])])


def _refuse_hidden_reward() -> NoReturn:
    raise EvalError(
        "This env shows its raw reward only as each episode's total, so a function cannot read it by step. Leave the "
        "wrappers that reshape reward out of the evaluation env."
    )
