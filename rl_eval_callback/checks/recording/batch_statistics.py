"""Where there is no training env: which statistics does training apply to a batch before the policy's first layer?"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from rl_eval_callback.checks.recording.between_layers import BetweenLayers, Follower
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import torch_fingerprint
from rl_eval_callback.support.trees import Array

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "truediv": 1}
_MOST_VALUES = 2**20


class Statistics(Follower):
    """Notes, for each tensor, the arrays that were applied alike to all of its rows."""

    def __init__(self) -> None:
        super().__init__()
        self.applied: Any = WeakIdKeyDictionary()
        self._passing: Any = WeakIdKeyDictionary()
        """The tensors that come from a random draw or from a batch's own rows, and so are no fixed statistics."""

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        generators, result = torch_fingerprint(), function(*args, **kwargs)
        with suppress(Exception):  # As inside `vmap`, where a tensor has no values.
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, trees.ARRAYS)]
            applied = {key: value for each in given for key, value in self.applied.get(each, {}).items()}
            applied |= self._statistic(getattr(function, "__name__", ""), given)
            is_passing = generators != torch_fingerprint() or any(each in self._passing for each in given)
            for made in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
                if applied:
                    self.applied[made] = applied
                if is_passing or any(each.shape.numel() > made.numel() for each in given if torch.is_tensor(each)):
                    self._passing[made] = None
        return result

    def _statistic(self, name: str, given: list[Array]) -> dict[int, Array]:
        neutral = _NEUTRAL.get(name.strip("_").removeprefix("i"))
        if neutral is None or len(given) != 2:
            return {}
        batch, other = (each.numel() if torch.is_tensor(each) else each.size for each in given)
        statistic = given[1]
        is_fixed = statistic not in self._passing and not getattr(statistic, "requires_grad", False)
        if not is_fixed or other >= batch or other > _MOST_VALUES or not trees.is_float(statistic):
            return {}
        return {id(statistic): trees.copy_leaf(statistic)} if (statistic != neutral).any() else {}


class BatchRecorder(BetweenLayers[Statistics]):
    """Records which statistics one training batch meets on its way to each layer."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        super().__init__(is_training)
        self.before: dict[nn.Module, list[Array]] = {}
        """The statistics that had been applied to each layer's input, at every call of that layer."""

    def on_input(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self.follower is not None:
            given = (leaf for _, leaf in trees.leaves(arguments[:1]))
            applied = [each for leaf in given for each in self.follower.applied.get(leaf, {}).values()]
            self.before[layer] = applied if self.before.get(layer, True) else []
