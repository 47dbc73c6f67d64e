"""The observer that calls `episode_metrics` and a `success` function, each on a TensorDict of one episode.

Large values, such as images, are recorded only if a function reads them. Until one does, a stand-in takes their place;
the first use of it starts the evaluation over, and from then on they are recorded.
"""

from collections.abc import Callable, Mapping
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
from rl_eval_callback.rollout.tracks import HIDDEN_REWARD, Path, Tracks, adds_up, tensordict_of
from rl_eval_callback.settings import EpisodeFunction
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.trees import Array

_ASKS_FOR_NO_VALUES = frozenset({"__get__", "size", "dim", "__len__", "numel", "is_floating_point"})


class _Unrecorded(torch.Tensor):
    """Stands in for values that were not recorded. It has their shape, and calls `on_use` when it is read."""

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
    """Make a private copy of the agent's episode functions, since they may run other networks."""
    functions = dict(agent.episode_metrics), agent.success
    return PrivateCopy(Original({"function": functions}, (), isolation, needs))


class EpisodeFunctions(Observer):
    def __init__(self, copy: PrivateCopy, tracks: Tracks, episodes: Mapping[int, Episode], read: set[Path]) -> None:
        """`read` holds the large values that are known to be read, and is added to."""
        self._copy, self._tracks, self._episodes, self._read = copy, tracks, episodes, read
        self._metrics, self._success = copy.roots["function"]

    def observe(self, step: Step) -> None:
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

    def _values(self, row: int, length: int, episode: Episode) -> dict[Path, torch.Tensor]:
        arrays = self._tracks.values(row, length, observations=length)
        values = {path: torch.from_numpy(each) for path, each in arrays.items()}
        for path, example in self._tracks.left_out.items():
            values[path] = _Unrecorded.of(example, length, partial(self._ask_for, path))
        if not adds_up(arrays["reward",], episode.reward):
            values["reward",] = _Unrecorded.of(np.float64(0), length, _refuse_hidden_reward)
        return values

    def _ask_for(self, path: Path) -> NoReturn:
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
        """Raise `StartOver` if a stand-in was read. The function may have caught the stand-in's own."""
        if not self._read.isdisjoint(self._tracks.left_out):
            raise StartOver("An episode function reads a value that was not recorded.")


def _tensordict(values: dict[Path, torch.Tensor]) -> Any:
    """A TensorDict of copies of the values, since a function may write to them."""
    own = {path: each if isinstance(each, _Unrecorded) else each.clone() for path, each in values.items()}
    return tensordict_of(own)


def _refuse_hidden_reward() -> NoReturn:
    raise EvalError(HIDDEN_REWARD.format("a function cannot read"))
