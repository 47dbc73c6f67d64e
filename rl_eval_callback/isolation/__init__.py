"""Play a live policy so that training cannot tell."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.isolation.reach import Reach
from rl_eval_callback.isolation.state import SavedState


@contextmanager
def isolated(reach: Reach, module: nn.Module | None = None) -> Iterator[None]:
    """Eval mode for all within `reach` and all of `module`; modes, state and generators are put back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(kept_generators(reach.generators))
        stack.callback(SavedState(reach).restore)
        stack.enter_context(_eval_mode(reach.modules if module is None else [module, *reach.modules]))
        # Not inference mode: an env may keep a tensor from `step` and update it in place later.
        stack.enter_context(torch.no_grad())
        # A matrix product's last bits depend on the thread count and on compilation, and a score must not.
        if (threads := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        if reach.compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _eval_mode(roots: Sequence[nn.Module]) -> Iterator[None]:
    modes: dict[nn.Module, bool] = {}
    for root in roots:
        if root not in modes:
            modes |= {module: module.training for module in root.modules()}
    trainable = {
        parameter: parameter.requires_grad
        for module in modes
        for parameter in module._parameters.values()
        if parameter is not None
    }
    try:
        _set_modes(dict.fromkeys(modes, False))
        yield
    finally:
        _set_modes(modes)
        for parameter, requires_grad in trainable.items():  # An override of `train` may freeze parameters.
            parameter.requires_grad = requires_grad


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    # Through `train`, parents first, so that overrides run; then the flags, whatever the overrides did.
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():
        if module.training != training:
            module.training = training
