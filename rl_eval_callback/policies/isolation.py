"""Play a live policy so that training cannot tell."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from rl_eval_callback.policies.journal import Journal
from rl_eval_callback.support.generators import kept_generators, seed_generators
from rl_eval_callback.support.walking.structure import Structure, is_unbuilt


@contextmanager
def isolated(structures: Sequence[Structure], module: nn.Module | None = None) -> Iterator[None]:
    """Eval mode for all in `structures` and all of `module`. Modes and generators are put back afterwards."""
    modules = [each for structure in structures for each in structure.modules]
    with ExitStack() as stack:
        stack.enter_context(kept_generators([each for structure in structures for each in structure.generators]))
        stack.enter_context(eval_mode(modules if module is None else [module, *modules], structures))
        for index, lazy in enumerate(filter(is_unbuilt, modules)):
            stack.enter_context(_built_from(lazy, (torch.initial_seed() + index + 1) % 2**32))
        # Not inference mode: an env may keep a tensor from `step` and update it in place later.
        stack.enter_context(torch.no_grad())
        # A matrix product's last bits depend on the thread count and on compilation, and a score must not.
        if (threads := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        if any(structure.compiled for structure in structures):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _built_from(lazy: nn.Module, seed: int) -> RemovableHandle:
    """Our first call makes a lazy layer's weights. They must follow training's seed, and not the evaluation's."""
    return lazy.register_forward_pre_hook(lambda *_: seed_generators(seed) if is_unbuilt(lazy) else None, prepend=True)


def overrides_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


@contextmanager
def eval_mode(roots: Sequence[nn.Module], structures: Sequence[Structure]) -> Iterator[None]:
    modes: dict[nn.Module, bool] = {}
    for root in roots:
        if root not in modes:
            modes |= {module: module.training for module in root.modules()}
    with ExitStack() as stack:
        # An override of `train` may change more than the flag, and need not undo it exactly.
        journal = Journal(*structures) if any(map(overrides_train, modes)) else None
        if journal is not None:
            stack.callback(journal.rewind)
            for parameter in (each for module in modes for each in module.parameters(recurse=False)):
                stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        stack.callback(_set_modes, modes)
        _set_modes(dict.fromkeys(modes, False))
        if journal is not None:
            journal.claim()
        yield


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    # Through `train`, parents first, so that overrides run; then the flags, whatever the overrides did.
    for module, training in modes.items():
        if module.training != training:
            with suppress(NotImplementedError):  # An exported module has no modes.
                module.train(training)
    for module, training in modes.items():
        if module.training != training:
            module.training = training
