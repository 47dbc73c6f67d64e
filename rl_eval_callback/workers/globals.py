"""State that pickling by name would lose: a worker imports the user's modules afresh, with their values at import."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch

from rl_eval_callback.isolation.holders import View
from rl_eval_callback.isolation.structure import Structure
from rl_eval_callback.workers.pruning import is_light


@dataclass(frozen=True)
class Globals:
    of_modules: dict[tuple[str, str], object]
    of_classes: dict[tuple[type, str], object]
    default_dtype: torch.dtype

    @classmethod
    def of(cls, reach: Structure, travels: Callable[[str, str, object], bool]) -> Self:
        """`travels` is given a value's module, its name and the value."""
        found = cls({}, {}, torch.get_default_dtype())
        for view in (holder.contents for holder in reach.holders if isinstance(holder.contents, View)):
            owner = view.source
            for name, value in view.copy().items():
                if isinstance(owner, dict) and (module := owner.get("__name__", "__main__")) != "__main__":
                    if travels(module, name, value):
                        found.of_modules[module, name] = value
                elif isinstance(owner, type) and not hasattr(owner, "__members__"):
                    is_setting = reach.follows(name) and is_light(value)
                    if is_setting and travels(owner.__module__, name, value):
                        found.of_classes[owner, name] = value
        return found

    def apply(self, stack: ExitStack) -> None:
        """Closing the stack undoes it."""
        loaded = {key: value for key, value in self.of_modules.items() if key[0] in sys.modules}
        modules = {(sys.modules[module], name): value for (module, name), value in loaded.items()}
        for (owner, name), value in (*modules.items(), *self.of_classes.items()):
            stack.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self.default_dtype)
