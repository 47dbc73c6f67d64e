"""What is the policy's own data, and what belongs to training, to torch and Lightning, or to the hparams."""

from collections.abc import Iterator
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import nn

from rl_eval_callback.checkpoints.data.measuring import is_container
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.support import entries, trees
from rl_eval_callback.support.foreign import is_a, is_config, is_env
from rl_eval_callback.support.walking.kinds import MODULE_INTERNALS, is_transparent
from rl_eval_callback.support.walking.parts import attributes_of, contents_of
from rl_eval_callback.support.walking.structure import MANY

SMALL = 2**16
"""A number of values. A larger frozen parameter is left to the state dict, and a larger unread array is a buffer."""
_SHORT = 64


def is_training_module(owner: object) -> bool:
    return is_a(owner, "LightningModule") and isinstance(owner, nn.Module)


def may_be_a_buffer(value: Any, is_trainings: bool = False) -> bool:
    """Whether a value that the policy does not read may be a replay buffer: it is large, or has its own state."""
    if isinstance(value, trees.ARRAYS):
        return (size_of(value) or 0) > (_SHORT if is_trainings else SMALL)
    if is_container(value):
        return len(value) > _SHORT
    return is_transparent(value) and not (callable(value) or is_config(value) or is_env(value))


def internals_of(owner: object) -> frozenset[str]:
    """The attributes that torch and Lightning keep on a module."""
    if not isinstance(owner, nn.Module):
        return frozenset()
    stock = (base for base in type(owner).__mro__ if base.__name__ == "LightningModule")
    return _of_lightning(list(stock)[-1]) if is_training_module(owner) else MODULE_INTERNALS


@cache
def _of_lightning(cls: type) -> frozenset[str]:
    return frozenset({*vars(cls()), "_hparams", "_hparams_initial", "_hparams_name"})


def settings_in(hparams: object) -> set[int]:
    """The identities of the tables, arrays and configs that the hparams consist of.

    An hparam with methods of its own, such as a normalizer that the constructor was given, is not among them.
    """
    return {id(node.value) for node in entries.walk(hparams, _parts_of_setting) if not node.is_leaf}


def _parts_of_setting(value: Any) -> entries.Parts | None:
    if is_config(value):
        if any(isinstance(each, FunctionType) and name[0] != "_" for name, each in vars(type(value)).items()):
            return None
        value = attributes_of(value)
    if not isinstance(value, dict | list | tuple):
        return {} if isinstance(value, trees.ARRAYS) else None
    return {} if len(value) > MANY else contents_of(value)


def state_tensors(module: nn.Module | None) -> Iterator[torch.Tensor]:
    for part in () if module is None else module.modules():
        transient = part._non_persistent_buffers_set
        buffers = (each for name, each in part._buffers.items() if name not in transient)
        yield from (each for each in (*part._parameters.values(), *buffers) if each is not None)
