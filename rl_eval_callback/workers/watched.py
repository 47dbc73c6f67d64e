"""The values that the envs' code names, as the process that holds the envs can watch them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.support.entries import Entries, Path, plain_parts
from rl_eval_callback.workers.reading import Namesake, Reader

ARGUMENTS, CLOSURE = "arguments", "closure"


@dataclass(frozen=True)
class Watched:
    """Reads the watched values. It is pickled with the sources, so in a worker it reads that worker's own."""

    getters: dict[Path, Callable[[], object]]
    """A function that gives each value, by the path under which its entries go."""
    reader: Reader

    def entries(self, sources: Iterable[EnvSource]) -> Entries:
        found = self.reader.entries(arguments_of(sources), (ARGUMENTS,))
        for root, get in self.getters.items():
            found |= self.reader.entries(get(), root)
        return found


def arguments_of(sources: Iterable[EnvSource]) -> list[object]:
    return [(each.factory, each.settings.env_kwargs, each.settings.reset_options) for each in sources]


def variable_of(carrier: FunctionType | type, name: str) -> object:
    """A class's attribute; or a function's default arguments, closure variable or global."""
    if isinstance(carrier, type):
        return vars(carrier).get(name)
    held = plain_parts(carrier) or {}
    return held[name] if name in held else carrier.__globals__.get(name)


class Change(Enum):
    """What some changed entries mean for the kept envs."""

    NONE = auto()
    POSSIBLE = auto()
    """The change matters only if the env was handed the LightningModule, so its `Witness` decides."""
    CERTAIN = auto()

    @classmethod
    def of(cls, paths: Collection[Path]) -> "Change":
        if all(path[0] in (ARGUMENTS, CLOSURE) and Namesake in map(type, path) for path in paths):
            return cls.POSSIBLE if paths else cls.NONE
        return cls.CERTAIN
