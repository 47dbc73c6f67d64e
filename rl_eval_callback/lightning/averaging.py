"""Score the average that `WeightAveraging` keeps, without ever swapping it into the module."""

from itertools import chain
from typing import Any

from rl_eval_callback.lightning import private, timing
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.policies.copying.copier import Copier
from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.settings.selectors import is_function_of_module
from rl_eval_callback.support.foreign import is_env
from rl_eval_callback.support.walking.reach import Reach


def scored_tensors(trainer: Trainer, module: Module, swapped_in: bool) -> Replacements:
    """The tensors to score in place of the module's: the average once there is one, and else the live weights.

    `swapped_in` is whether Lightning's validation loop has made the two change places.
    """
    for averager in timing.averagers(trainer):
        count = private.averaged_models(averager)
        if count is not None and (count > 0) != swapped_in:
            own, other = (chain(each.parameters(), each.buffers()) for each in (module, private.average_of(averager)))
            return {id(tensor): replacement for tensor, replacement in zip(own, other, strict=False)}
    return {}


def module_for(selectors: list[Any], module: Module, replacements: Replacements) -> Module:
    """The module to apply the selectors to.

    A selector that runs code may compute with the weights, so it gets a copy that holds the replacements.
    """
    if not replacements:
        return module
    names = [name for each in selectors if isinstance(each, str) for name in each.split(".")]
    has_property = any(
        isinstance(getattr(type(each), name, None), property) for name in names for each in module.modules()
    )
    if not has_property and not any(map(is_function_of_module, selectors)):
        return module
    if not all(isinstance(each, str) or is_function_of_module(each) or is_env(each) for each in selectors):
        return module  # An object is the module's own, and the policy must still be seen to hold it.
    reach = Reach({"": (module, selectors)}, ("forward", "train", *names))
    copy = Copier(reach, replacements, Needs())(module)
    copy.eval()
    return copy
