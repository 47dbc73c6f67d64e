"""Modules in a private copy: the tables that torch keeps in each, and TorchScript."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import nn

from rl_eval_callback.policies.copying.containers import Copy
from rl_eval_callback.policies.copying.stand_ins import LOGGING_METHODS
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.foreign import is_a, package_of
from rl_eval_callback.support.walking.kinds import ATOM_TYPES, MODULE_INTERNALS

State = dict[str, Any]


def copy_state(module: nn.Module, copy: Copy, copy_attributes: Callable[[State], State]) -> State:
    """Copy a module's `__dict__`. `copy_attributes` may leave out the attributes and submodules that no code names."""
    state = vars(module).copy()
    state.pop("_compiled_call_impl", None)
    own = copy_attributes({name: each for name, each in state.items() if name not in MODULE_INTERNALS})
    for name, table in state.items():
        if name in own or type(table) in ATOM_TYPES:
            continue
        if not table:
            state[name] = type(table)()
        elif name == "_modules":
            state[name] = copy_attributes(dict(table))
        elif name.endswith("_hooks"):  # Those of `wandb.watch` would log our calls.
            kept = (item for item in list(table.items()) if package_of(item[1]) != "wandb")
            state[name] = type(table)((key, copy(each)) for key, each in kept)
        elif type(table) is dict:
            state[name] = {key: copy(each) for key, each in table.copy().items()}
        else:
            state[name] = copy(table)
    state |= own
    return state | LOGGING_METHODS if is_a(module, "LightningModule") else state


def copy_script(module: nn.Module, replacements: Replacements) -> nn.Module:
    """Copy a TorchScript module whole, weights included, since it keeps its state in C++."""
    new = deepcopy(module)
    pairs = zip((*new.parameters(), *new.buffers()), (*module.parameters(), *module.buffers()), strict=True)
    for own, original in pairs:
        own.data.copy_(replacements.get(id(original), own).data)
    return new
