"""What an env is, as far as can be seen from outside: its plain attributes, and what a few actions lead to.

All reading of an env's state goes through this module, and so through one walk. A path starts with the depth of a
layer, counted from the outermost wrapper.
"""

import pickle
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.envs.wrappers import is_statistics
from rl_eval_callback.support import entries
from rl_eval_callback.support.entries import Entries, Node, Parts, Path
from rl_eval_callback.support.foreign import Env, has_library_class, is_a, is_env
from rl_eval_callback.support.generators import Generator, generator_state, is_generator
from rl_eval_callback.support.walking.parts import attributes_of

REPLAY: Path = ("replay",)
_MOST_NODES = 10_000
"""Where the walk stops, since a simulator's scene graph has no end. What is farthest from the env is left out."""
_MOST_VALUES = 2**22
"""The most values that are read of one array, such as a mapped file. They are evenly spaced."""
_DEPTH_OF_COUNTERS = 4


@dataclass(frozen=True)
class Description:
    """Digests of an env, which are equal for envs that were built alike. It can be sent to another process."""

    attributes: Entries
    replay: tuple[int, ...] = ()
    """Digests of a reset and of a few steps after it, as `Recording.replay` gives them."""

    def differences(self, other: "Description") -> set[Path]:
        return entries.differing(self.attributes, other.attributes) | (
            {REPLAY} if self.replay != other.replay else set()
        )

    def attribute_of(self, path: Path) -> Path:
        """The attribute that the path leads into. The entries of a dict, such as a config, each count as one."""
        return path[: 3 if self.attributes.get(path[:2]) == ("dict", None) else 2]


def describe(env: Env) -> Description:
    """The description of the env's attributes. It has no replay, so the env is left as it is."""
    return describe_with_values(env)[0]


def describe_with_values(env: Env) -> tuple[Description, list[object]]:
    """That description, and all the values that it is of."""
    nodes = list(_nodes(env))
    return Description({node.path: _digest_or_pickle(node) for node in nodes}), [node.value for node in nodes]


def is_shared(path: Path, one: Env, other: Env) -> bool:
    """Whether the path leads through an object that both envs hold, so that it cannot differ between them."""
    ours: Any = _layers_of(one)
    theirs: Any = _layers_of(other)
    for key in path:
        parts = [entries.parts_in(each, _parts) or {} for each in (ours, theirs)]
        if not all(key in each for each in parts):
            return False
        ours, theirs = (each[key] for each in parts)
        if ours is theirs and not isinstance(ours, entries.ATOMS):
            return True
    return False


class Replaced(NamedTuple):
    """Stands for a value that cannot be read: how often another has taken its place."""

    times: int


class StateHistory:
    """One env's state at several times. Only the changes are kept."""

    def __init__(self, env: Env) -> None:
        self._env, self._reads = env, 0
        self._first: Entries = {}
        self._last: Entries = {}
        self._changes: dict[Path, dict[int, Hashable]] = {}
        """Each path's new digests, by the number of the read that showed them."""
        self._unreadable: dict[Path, tuple[object, int]] = {}

    def read(self) -> None:
        state: Entries = {}
        for node in _nodes(self._env):
            state[node.path] = self._count_replacements(node) if (digest := _digest(node)) is None else digest
        if not self._reads:
            self._first = state
        changed = entries.differing(self._last, state) if self._reads else set()
        if len(state) >= _MOST_NODES:  # The walk may have stopped elsewhere.
            changed &= state.keys() & self._last.keys()
        for path in changed:
            self._changes.setdefault(path, {})[self._reads] = state.get(path)
        self._last, self._reads = state, self._reads + 1

    def forget_what_is_shared_with(self, other: Env) -> None:
        """Drop the changes in objects that both envs hold, such as a log. They say nothing of one env's state."""
        self._changes = {path: each for path, each in self._changes.items() if not is_shared(path, self._env, other)}

    @property
    def holds_iterator(self) -> bool:
        """Whether an iterator outlasts a reset. It may have advanced, since its position cannot be read."""
        kinds = {type(value) for path, (value, times) in self._unreadable.items() if path in self._first and not times}
        return any(hasattr(kind, "__next__") for kind in kinds.difference(weakref.ProxyTypes))

    def traces(self) -> Entries:
        """The entries that changed between the first two reads. A new handle or an equal copy does not count."""
        return {
            path: changes[1]
            for path, changes in self._changes.items()
            if 1 in changes and path not in self._unreadable
            if isinstance(changes[1], entries.MetBefore) == isinstance(self._first.get(path), entries.MetBefore)
        }

    def turns(self) -> Entries:
        """The changes of each entry that "turns": it rests and then changes, or returns to an old value.

        A level or a task index does so. A plain count of resets does not, since it takes a new value at every read.
        """
        return {
            path: tuple(changes.items())
            for path, changes in self._changes.items()
            if path in self._first
            if max(changes) > len(changes) or len({self._first[path], *changes.values()}) <= len(changes)
        }

    def hides_a_turn(self) -> bool:
        """Whether something that cannot be read is replaced only now and then, or perhaps by an iterator."""
        return any(path in self._unreadable for path in (self._changes if self.holds_iterator else self.turns()))

    def moving_states(self) -> list[Entries]:
        """For each read, the digests of the readable entries that have ever changed."""
        state = {path: self._first.get(path) for path in self._changes if path not in self._unreadable}
        states = []
        for read in range(self._reads):
            state = {path: self._changes[path].get(read, digest) for path, digest in state.items()}
            states.append({path: digest for path, digest in state.items() if digest is not None})
        return states

    def _count_replacements(self, node: Node) -> Replaced:
        value, times = self._unreadable.get(node.path, (node.value, 0))
        times += value is not node.value
        self._unreadable[node.path] = node.value, times
        return Replaced(times)


def has_state(env: Env, state: Entries) -> bool:
    """Whether the env holds these entries of a `StateHistory`. It reads no others, so it is quick."""
    find = entries.Finder(_layers_of(env), _parts)

    def holds(path: Path, digest: Hashable) -> bool:
        node = find(path)
        if isinstance(digest, entries.MetBefore):
            return node is not None and (first := find(digest.path)) is not None and node.value is first.value
        return node is not None and _digest(node) == digest

    return all(holds(path, digest) for path, digest in state.items())


def counters_of(env: Env) -> dict[Path, float]:
    """The numbers and the lengths in the attributes of its own layers, and in the objects and dicts among them."""
    layers = {depth: layer for depth, layer in _layers_of(env).items() if not has_library_class(layer)}
    found = entries.walk(layers, _parts_with_counters, _DEPTH_OF_COUNTERS)
    return {
        path: len(value) if isinstance(value, Sized) else value
        for path, value, _ in found
        if issubclass(type(value), int | float | list | set)
    }


def generators_of(env: Env) -> dict[Path, Generator]:
    leaves = (node for node in _nodes(env) if node.is_leaf and not entries.is_data(node.value))
    return {node.path: node.value for node in leaves if _is_generator(node.value)}


def generator_at(env: Env, path: Path) -> Generator | None:
    node = entries.Finder(_layers_of(env), _parts)(path)
    return node.value if node is not None and _is_generator(node.value) else None


def generator_states(env: Env) -> dict[Path, bytes]:
    return {path: generator_state(each) for path, each in generators_of(env).items()}


def _layers_of(env: Env) -> dict[int, Env]:
    """The layers of the env and of its first sub-env, by depth. Other sub-envs are among its attributes."""
    return dict(enumerate(all_layers(env, rows=1)))


def _nodes(env: Env) -> Iterator[Node]:
    return islice(entries.walk(_layers_of(env), _parts), _MOST_NODES)


def _parts(value: Any) -> Parts | None:
    if isinstance(value, gym.Space):
        return vars(value)
    if not is_env(value):
        return entries.plain_parts(value)
    if is_statistics(type(value)):  # It notes the time at each reset, and changes no episode.
        return {"env": vars(value).get("env")}
    parts = attributes_of(value)
    if "<locals>" in type(value).__qualname__:  # A factory has defined the class, and its variables are the env's.
        parts["__class__"] = {name: each for name, each in vars(type(value)).items() if type(each) is FunctionType}
    # While an env is in use, our own patches shadow these methods.
    return {name: each for name, each in parts.items() if name not in ("step", "reset")}


def _parts_with_counters(value: Any) -> Parts | None:
    is_table = isinstance(value, dict) or not (has_library_class(value) or isinstance(value, list | tuple))
    return (value if isinstance(value, dict) else attributes_of(value)) if is_table else None


def _is_generator(value: object) -> bool:
    return is_a(value, "Generator", "RandomState", "Random") and is_generator(value)


def _digest(node: Node) -> Hashable:
    value = node.value
    if issubclass(type(value), np.ndarray) and value.size > _MOST_VALUES:
        return value.shape, entries.digest(value.flat[:: value.size // _MOST_VALUES + 1])
    digest = entries.digest_of(node)
    return zlib.crc32(generator_state(value)) if digest is None and _is_generator(value) else digest


def _digest_or_pickle(node: Node) -> Hashable:
    """A node's digest or, for an extension's own type such as a MuJoCo model, a checksum of its pickle."""
    value, digest = node.value, _digest(node)
    if digest is None and not has_library_class(value):
        with suppress(Exception):
            return None if hasattr(value, "__dict__") else zlib.crc32(pickle.dumps(value))
    return digest
