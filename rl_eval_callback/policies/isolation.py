"""What surrounds an evaluation: torch's own state, the generators, and the `training` flags of the user's modules."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.foreign import is_a
from rl_eval_callback.support.generators import kept_generators, seed_generators
from rl_eval_callback.support.walking.kinds import is_unbuilt
from rl_eval_callback.support.walking.reach import Reach

_CALLED_BY_US = ("forward", "train", "reset", "freeze")


class Isolation(ExitStack):
    """Sets that state for an evaluation, and puts it back on closing.

    The user's modules are switched too. A copy is played, but its code may reach the real module through a global.
    """

    def __init__(self, module: nn.Module | None, replacements: Replacements) -> None:
        super().__init__()
        self.module, self.replacements = module, replacements
        self._switched_off: dict[nn.Module, None] = {}
        self.threads = torch.get_num_threads()
        """The number of torch's threads outside the evaluation."""
        self._lazy: list[nn.Module] = []

    def __enter__(self) -> Self:
        self._trainings_seed = torch.initial_seed()
        self.enter_context(kept_generators())
        # Lightning validates in inference mode, but an env may keep a tensor and update it in place later.
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.no_grad())
        # A matrix product's last bits depend on the thread count and on compilation, and a score must not.
        if self.threads > 1:
            self.callback(torch.set_num_threads, self.threads)
            torch.set_num_threads(1)
        self.callback(_set_flags, self._switched_off, True)
        self.hold_in_eval_mode(self.module.modules() if self.module is not None else ())
        return self

    def include(self, reach: Reach) -> None:
        self.hold_in_eval_mode(reach.modules)
        for lazy in filter(is_unbuilt, reach.modules):
            if lazy not in self._lazy:
                self._lazy.append(lazy)
                self.enter_context(_seed_first_call(lazy, (self._trainings_seed + len(self._lazy)) % 2**32))
        if reach.compiled:
            self.enter_context(torch.compiler.set_stance("force_eager"))

    def hold_in_eval_mode(self, modules: Iterable[nn.Module]) -> None:
        """Clear the modules' `training` flags. An override of `train` may do more, so it runs only on the copy."""
        training = dict.fromkeys(each for each in modules if each.training)
        self._switched_off |= training
        _set_flags(training, False)

    def was_training(self, module: nn.Module) -> bool:
        return module.training or module in self._switched_off


def overrides_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def reach_with_parents(
    roots: object, module: nn.Module | None, also_named: Iterable[str] = ()
) -> tuple[Reach, tuple[nn.Module, ...]]:
    """What a copy needs, and the modules around it in `module` whose own `train` may switch it."""
    names = (*_CALLED_BY_US, *also_named)
    reach = Reach({"": roots}, names)
    parents = tuple(
        each
        for each in (module.modules() if module is not None else ())
        if overrides_train(each) and each not in reach
        if is_a(each, "LightningModule") or any(part in reach for part in each.modules())
    )
    return (Reach({"": (roots, parents)}, names) if parents else reach), parents


def _set_flags(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in vars(module):  # Quicker than a module's own `__setattr__`.
            vars(module)["training"] = training
        else:
            module.training = training


def _seed_first_call(lazy: nn.Module, seed: int) -> RemovableHandle:
    """Seed a lazy layer's first call. That makes its weights, which must follow training's seed and not ours."""
    return lazy.register_forward_pre_hook(lambda *_: seed_generators(seed) if is_unbuilt(lazy) else None, prepend=True)
