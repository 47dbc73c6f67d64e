"""What a row of the table of settings holds, and how rows become a dataclass's fields and a docstring."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from rl_eval_callback.settings.parsers import Parser
from rl_eval_callback.support.foreign import parameters_of

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Flag:
    """How `rl-eval` takes a setting."""

    metavar: str | None = None
    note: str = ""
    """What the flag's help adds to the setting's own."""
    reads: Literal["text", "switch", "json", "json or text", "json or names"] = "text"
    choices: Sequence[str] | None = None
    overrides_stored: bool = True
    """Whether a checkpoint's value is the default. It is not for a setting that belongs to the machine."""


@dataclass(frozen=True)
class Setting:
    default: Any
    parser: Parser
    help: str
    note: str = ""
    """What a docstring adds to the help."""
    flag: Flag | None = None
    may_be_function: bool = False
    """Whether the value may be a function. A checkpoint then holds its import path."""
    may_hold_arrays: bool = False
    """Whether the value may hold arrays and paths. A checkpoint then holds them as tagged builtins."""

    def described(self, note: str, with_default: bool = True) -> str:
        has_default = with_default and isinstance(self.default, int | str)
        return " ".join(filter(None, (self.help, f"By default {self.default!r}." if has_default else "", note)))


def row(default: Any, parser: Parser, help: str, note: str = "", flag: Flag | None = None, **storage: bool) -> Any:
    """A dataclass's field that carries its `Setting`."""
    metadata = {Setting: Setting(default, parser, help, note, flag, **storage)}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def rows_of(section: Any) -> dict[str, Setting]:
    return {each.name: each.metadata[Setting] for each in fields(section)}


def documents(table: Mapping[str, Setting]) -> Callable[[Class], Class]:
    """A decorator that lists a class's settings in its docstring, where `help` and LightningCLI look for them."""

    def with_arguments(cls: Class) -> Class:
        names = [name for name in parameters_of(cls) if name in table]
        lines = (f"    {name}: {table[name].described(table[name].note)}" for name in names)
        text = inspect.cleandoc(cls.__doc__ or "")
        cls.__doc__ = "\n".join((text if "\nArgs:" in text else f"{text}\n\nArgs:", *lines))
        return cls

    return with_arguments
