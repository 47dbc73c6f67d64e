"""In which attributes does training's env differ from a new one of ours, so that it plays otherwise?"""

import copy
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from rl_eval_callback.envs.description import Description, describe
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.support import entries, trees
from rl_eval_callback.support.entries import Path
from rl_eval_callback.support.foreign import Env, patched
from rl_eval_callback.support.generators import seed_generators
from rl_eval_callback.support.walking.code import assigned_in, names_in

_REPLAYED_STEPS, _MOST_TRIALS, _EPISODES_FOR_LATE_WRITES = 16, 16, 16


class Difference(NamedTuple):
    """One attribute of a layer, or one entry of a dict that it holds."""

    layer: Env
    """The wrapper or the env, on our side."""
    path: Path
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        name = f"{type(self.layer).__name__}.{self.path[0]}" + "".join(f"[{key!r}]" for key in self.path[1:])
        return f"`{name}` is {reprlib.repr(self.theirs)} in training and {reprlib.repr(self.ours)} here"


def differences(training: Env, new_env: Callable[[], Env], source: EnvSource) -> list[Difference]:
    """Compare two single envs. What resets and steps write, and what differs between new envs, does not count."""
    env, trainings = new_env(), {type(layer): layer for layer in layers(training)}
    seed, replay = source.settings.seed, partial(_replay, source)
    as_built = list(map(describe, layers(env)))
    replay(env, seed, 2)
    replay(env, seed + 1, 2)
    found = [
        difference
        for layer, built in zip(layers(env), as_built, strict=True)
        if type(layer) in trainings and not isinstance(layer, TimeLimit)
        for difference in _of_layer(layer, built, trainings[type(layer)])
    ]
    mattering = [each for each in found[:_MOST_TRIALS] if _matters(each, partial(replay, env, seed))]
    mattering = [each for each in mattering if each.path[0] not in _assigned_in_play(type(each.layer))]
    if not mattering:
        return []
    second = new_env()
    for episode in range(_EPISODES_FOR_LATE_WRITES):
        replay(second, seed + episode)
    by_class = {type(layer): layer for layer in layers(second)}
    return [each for each in mattering if _is_same(_value_at(by_class[type(each.layer)], each.path), each.ours)]


def _assigned_in_play(cls: type) -> set[str]:
    """The attributes that `step`, `reset` and the methods that they name assign.

    They are read from the code, since random actions may never earn a curriculum's next level.
    """
    waiting, seen, assigned = ["step", "reset"], set[str](), set[str]()
    while waiting:
        seen.add(name := waiting.pop())
        for method in (vars(base).get(name) for base in cls.__mro__):
            if isinstance(method, FunctionType):
                assigned |= assigned_in(method.__code__)
                waiting += names_in(method.__code__) - seen - {"__init__"}
    return assigned


def _of_layer(layer: Env, as_built: Description, theirs: Env) -> Iterator[Difference]:
    used = describe(layer)

    def attributes(other: Description) -> set[Path]:
        return {used.attribute_of(path)[1:] for path in used.differences(other) if path[:1] == (0,) and path[1:]}

    for path in sorted(attributes(describe(theirs)) - attributes(as_built), key=repr):
        with suppress(LookupError):
            values = _value_at(layer, path), _value_at(theirs, path)
            if all(map(_is_plain, values)) and not _is_same(*values):
                yield Difference(layer, path, *values)


def _matters(difference: Difference, replay: Callable[[], list[int]]) -> bool:
    """Whether our env plays otherwise with training's value."""
    layer, (name, *key), _, theirs = difference
    value = copy.deepcopy(theirs)
    value = {**_value_at(layer, (name,)), key[0]: value} if key else value  # The dict may be the user's own.
    before = replay()
    with patched(layer, str(name), value):
        try:
            is_other = replay() != before
        except Exception:  # It goes with other values, as a size does with the arrays that were made from it.
            is_other = True
    return is_other and replay() == before


def _replay(source: EnvSource, env: Env, seed: int, steps: int = _REPLAYED_STEPS) -> list[int]:
    seed_generators(seed)
    seen = [trees.digest(env.reset(seed=seed, **source.reset_arguments(seed))[0])]
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(space.sample())
        seen.append(trees.digest((observation, reward, terminated)))
        if terminated or truncated:
            break
    return seen


def _value_at(layer: Env, path: Path) -> Any:
    value: Any = vars(layer)
    for key in path:
        value = value[key]
    return value


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*entries.ATOMS, np.ndarray))


def _is_same(one: object, other: object) -> bool:
    return trees.digest(one) == trees.digest(other)
