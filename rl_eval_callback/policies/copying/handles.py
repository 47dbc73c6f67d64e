"""Tell which objects stand for something outside them, such as a file or the Trainer. A copy shares those."""

import queue
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.support.foreign import has_library_class, is_a, is_users
from rl_eval_callback.support.walking.kinds import (
    BORROWED_FROM_OUTSIDE,
    is_outside,
    is_plain_layer,
    is_transparent,
)
from rl_eval_callback.support.walking.reach import Reach

HANDLES = ("socket", "_IOBase", "Thread", "Popen", "BaseProcess", "_ConnectionBase")


def is_handle(value: Any, reach: Reach, needs: Needs) -> bool:
    attributes = getattr(value, "__dict__", {})
    cls: type = type(value)
    if not is_plain_layer(cls) and _replays_a_graph(value, attributes, reach):
        return True
    if isinstance(value, nn.Module | gym.Space | torch.optim.Optimizer):
        return False
    if is_outside(value):
        return not any(name in attributes and name in reach.names for name in BORROWED_FROM_OUTSIDE)
    if isinstance(value, queue.Queue):
        return needs.shares_queues
    if not is_transparent(value):
        return True
    # A package's connection is kept up by threads and finalizers that know only the original.
    is_connection = hasattr(type(value), "__del__") or any(is_a(each, *HANDLES) for each in list(attributes.values()))
    return is_connection and not is_users(type(value).__module__)


def _replays_a_graph(value: object, attributes: dict[str, Any], reach: Reach) -> bool:
    """Whether the object replays a CUDA graph. That uses the original's tensors, whatever copies it is handed."""
    graphs = (name for name, each in list(attributes.items()) if type(each) is torch.cuda.CUDAGraph)
    return any(name in reach.names or has_library_class(value) for name in graphs)
