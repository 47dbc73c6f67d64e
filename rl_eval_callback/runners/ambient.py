"""State that pickling by name would lose: a worker imports the user's modules afresh, with their values at import."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from rl_eval_callback.foreign import is_installed
from rl_eval_callback.isolation.reach import Reach
from rl_eval_callback.runners.pruning import is_light


@dataclass(frozen=True)
class Ambient:
    globals: dict[tuple[str, str], Any]
    class_attributes: dict[tuple[type, str], Any]
    default_dtype: torch.dtype

    @classmethod
    def of_policy(cls, reach: Reach) -> "Ambient":
        found = {(namespace.get("__name__", "__main__"), name): namespace[name] for namespace, name in reach.globals}
        return cls(
            {key: value for key, value in found.items() if key[0] != "__main__"},
            {(owner, name): vars(owner)[name] for owner, name in reach.class_data if is_light(vars(owner)[name])},
            torch.get_default_dtype(),
        )

    @classmethod
    def of_env(cls, builder: Any) -> "Ambient":
        """Only the user's own plain configuration. A simulator's "already started" must not travel."""
        found = cls.of_policy(Reach({"env": builder}, also=("__init__", "reset", "step")))

        def is_configuration(module: str, name: str, value: Any) -> bool:
            return not name.startswith("_") and not is_installed(module) and is_light(value)

        return cls(
            {key: value for key, value in found.globals.items() if is_configuration(*key, value)},
            {
                key: value
                for key, value in found.class_attributes.items()
                if is_configuration(key[0].__module__, key[1], value)
            },
            found.default_dtype,
        )

    def apply(self, stack: ExitStack) -> None:
        """Closing the stack undoes it."""
        loaded = {key: value for key, value in self.globals.items() if key[0] in sys.modules}
        modules = {(sys.modules[module], name): value for (module, name), value in loaded.items()}
        for (owner, name), value in (*modules.items(), *self.class_attributes.items()):
            stack.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self.default_dtype)
