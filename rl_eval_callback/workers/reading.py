"""Read the settings that some code names as entries, which compare between two times or two processes."""

from collections.abc import Set
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from rl_eval_callback.support import entries
from rl_eval_callback.support.entries import Entries, Parts, Path
from rl_eval_callback.support.foreign import has_library_class, is_a, is_config, is_env
from rl_eval_callback.support.walking.parts import WRAPPERS

_PROGRESS = ("global_step", "current_epoch")


class Namesake(str):
    """A LightningModule's attribute that only the env's code names, which may mean an attribute of the env."""


@dataclass(frozen=True)
class Reader:
    """Turns a value into entries.

    Machinery is whatever is no data, such as a lock or an env. Of a table that holds any, only the `names` are read.
    """

    names: Set[str] = frozenset()
    enters_machinery: bool = False
    """Whether the names are read in any such object, a LightningModule too, and not only in a dict or a config."""
    namesakes: Set[str] = frozenset()

    def entries(self, value: object, root: Path = ()) -> Entries:
        machinery: dict[int, tuple[object, bool]] = {}

        def is_machinery(part: object) -> bool:
            if entries.is_data(part) and not isinstance(part, dict):
                return False
            if id(part) not in machinery:
                machinery[id(part)] = part, False  # It may hold itself.
                machinery[id(part)] = part, entries.parts_in(part, parts_of) is None and entries.digest(part) is None
            return machinery[id(part)][1]

        def parts_of(whole: Any) -> Parts | None:
            if is_env(whole):
                return None
            parts = entries.plain_parts(whole)
            if parts is None:
                return self._named_in(whole) if self.enters_machinery and not entries.is_data(whole) else None
            has_no_names = isinstance(whole, (list, tuple, FunctionType, *WRAPPERS))
            if has_no_names or not any(map(is_machinery, parts.values())):
                return parts
            is_read = self.enters_machinery or isinstance(whole, dict) or is_config(whole)
            return {key: part for key, part in parts.items() if is_read and key in self.names} or None

        return {(*root, *node.path): entries.digest_of(node) for node in entries.walk(value, parts_of)}

    def is_plain(self, value: object) -> bool:
        """Whether it is data, and no machinery."""
        return self.entries(value)[()] is not None

    def _named_in(self, machinery: Any) -> Parts | None:
        if is_a(machinery, "Trainer") and has_library_class(machinery):
            return {name: getattr(machinery, name) for name in _PROGRESS if name in self.names} or None
        if not is_a(machinery, "LightningModule") or has_library_class(machinery):
            return None
        tables = [vars(machinery), machinery._modules, machinery._buffers, machinery._parameters]
        named = {name: table[name] for table in tables for name in sorted(self.names & table.keys())}
        return {Namesake(name) if name in self.namesakes else name: part for name, part in named.items()} or None
