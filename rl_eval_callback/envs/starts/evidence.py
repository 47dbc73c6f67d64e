"""Experiments for the checks of an env. Each gives evidence, and a `Judge` says what it means."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from rl_eval_callback.envs.description import describe, describe_with_values, generator_states, generators_of
from rl_eval_callback.envs.replay import EnvCopy, Recording, Transcript
from rl_eval_callback.errors import Checks
from rl_eval_callback.support import entries, trees
from rl_eval_callback.support.entries import Path
from rl_eval_callback.support.foreign import is_library
from rl_eval_callback.support.generators import generator_fingerprint, is_generator, kept_generators, seed_generators
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.support.walking.code import mentioned_in, names_in

GeneratorStates = dict[Path, bytes]
_STEPS = 32


class Meddling(NamedTuple):
    """Three transcripts of one env: two on its own, and one while another env or row was played differently."""

    alone: Transcript
    again: Transcript
    meddled: Transcript


class Judge(Protocol):
    """The checks that the probe and the audit report to."""

    def rows_in_step(self, checks: Checks) -> None:
        """Report that all rows of a batch go through the same starts together."""

    def copies(self, evidence: Meddling, checks: Checks) -> None:
        """Judge whether separate envs affect each other."""

    def rows(self, evidence: Meddling, checks: Checks) -> None:
        """Judge whether the rows of a batched env affect each other."""

    def generators(self, used: GeneratorStates, new: GeneratorStates, other: GeneratorStates, checks: Checks) -> None:
        """Judge the generator states of a used env that no longer repeats an episode, and of two new envs."""


def reset_for_generators(copy: EnvCopy, seed: int) -> GeneratorStates:
    copy.reset(seed)
    return generator_states(copy.adapter.env)


def differences_from(recording: Recording, new: EnvCopy) -> set[Path]:
    """Reset a new env as the recorded one was, and give the paths at which their attributes then differ."""
    assert recording.as_started is not None
    as_built = describe(new.adapter.env).attributes
    while new.resets <= recording.earlier_resets:
        new.reset(recording.seed)
    description, values = describe_with_values(new.adapter.env)
    ours, theirs = recording.as_started.attributes, description.attributes
    held, paths = dict(zip(theirs, values, strict=False)), entries.differing(ours, theirs)

    def says_nothing(path: Path) -> bool:
        if type(held.get(path[:1])) is PassiveEnvChecker:  # It keeps the first observation, and changes no episode.
            return True
        # A simulator's state, such as MuJoCo's data, is read as one pickle. That differs even between equal envs.
        value, before, after = held.get(path), as_built.get(path), theirs.get(path)
        is_pickled = type(before) is type(after) is int and not entries.is_data(value) and not is_generator(value)
        return is_pickled and before != after

    # Where an entry has come or gone inside an attribute, as in a log, it is its holder that differs.
    whole = (ours.keys() & theirs.keys()) | {path for path in paths if len(path) <= 2}
    return {path if path in whole else path[:-1] for path in paths if not says_nothing(path)}


def mere_notes_of_the_seed(recording: Recording, new: EnvCopy, paths: set[Path]) -> set[Path]:
    """Those of the paths that hold the factory's seed itself and that no step reads, as in a spec's arguments."""
    assert recording.as_started is not None
    description, values = describe_with_values(new.adapter.env)
    held = (recording.as_started.attributes, recording.built_with), (description.attributes, new.built_with)
    notes = {path for path in paths if all(each.get(path) == entries.digest(seed) for each, seed in held)}
    read = _mentioned_by_steps(values) if notes else set()
    return {path for path in notes if isinstance(path[-1], str) and path[-1] not in read}


def _mentioned_by_steps(values: list[object]) -> set[str]:
    """The names in all code that a step may reach, given all the values that the env holds."""
    members = defaultdict(list)
    for kind in {base for value in values for base in type(value).__mro__}:
        if issubclass(kind, gym.Env) or not is_library(kind.__module__):
            for name, member in vars(kind).items():
                members[name].append(member)
    waiting: list[Any] = [*members["step"], *members["__call__"], *values]
    names: set[str] = set()
    seen: set[FunctionType] = set()
    while waiting:
        each = waiting.pop()
        if issubclass(type(each), property):
            waiting.append(each.fget)
        elif issubclass(type(each), MethodType | staticmethod | classmethod):
            waiting.append(each.__func__)
        elif type(each) is FunctionType and each not in seen:
            seen.add(each)
            is_own = not is_library(each.__globals__.get("__name__"))
            mentioned = (mentioned_in if is_own else names_in)(each.__code__)  # A library's texts are only labels.
            names |= mentioned.union(each.__code__.co_freevars)
            waiting += [member for name in mentioned for member in members[name]]
            waiting += (entries.plain_parts(each) or {}).values()  # Such as what a decorator wraps.
            if is_own:
                found = list(map(each.__globals__.get, mentioned))
                holders = [vars(one) for one in found if issubclass(type(one), ModuleType | type)]
                waiting += [*found, *(holder.get(name) for holder in holders for name in mentioned)]
    return names


def meddle_with_copy(recording: Recording, new_copy: Callable[[], EnvCopy], other: EnvCopy) -> Meddling:
    """Replay the recording twice alone, and once with another env being reset and stepped before each step."""
    alone, again = _replay(recording, new_copy()), _replay(recording, new_copy())
    return Meddling(alone, again, _replay(recording, new_copy(), other) if alone == again else ())


def _replay(recording: Recording, copy: EnvCopy, meddler: EnvCopy | None = None) -> Transcript:
    # They may be the user's, and the other env's too. Sharing a generator is not sharing a world.
    generators = list(generators_of(copy.adapter.env).values())

    def meddle(action: Tree) -> None:
        if meddler is not None:
            with kept_generators(generators):
                meddler.reset(recording.seed + 1)
                meddler.step(action)

    with kept_generators(generators):
        # An env that does not seed its own generators would never repeat itself, and so could show nothing.
        seed_generators(recording.seed, generators)
        return recording.replay(copy, _STEPS, meddle)


def meddle_with_row(batch: EnvCopy, seed: int) -> Meddling | None:
    """Give the first row other random actions, and watch the other rows. Gives None if they are unaffected."""
    space, rows = deepcopy(batch.adapter.action_space), batch.adapter.rows
    space.seed(0)
    # The others repeat one action, since a large batch would take long to sample.
    samples = [[space.sample() for _ in range(3)] for _ in range(_STEPS)]
    usual, other = ([trees.stack([each[at], *[each[2]] * (rows - 1)]) for each in samples] for at in (0, 1))
    pairs = zip(_play_other_rows(batch, seed, usual), _play_other_rows(batch, seed, other), strict=False)
    steps = next((at for at, (one, two) in enumerate(pairs) if one != two), None)
    if steps is None:
        return None
    transcripts, draws = [], []
    for actions in (usual, other, usual):
        transcripts.append(_play_other_rows(batch, seed, actions[:steps]))
        draws.append((generator_states(batch.adapter.env), generator_fingerprint()))
    # Rows that only share a generator get other luck, and are still episodes of their own.
    return Meddling(transcripts[0], transcripts[2], transcripts[1]) if draws[0] == draws[1] else None


def _play_other_rows(batch: EnvCopy, seed: int, actions: list[Tree]) -> Transcript:
    """Play the actions, and digest all rows but the first. Stop when a row ends, as its reset may move others."""
    others = slice(1, None)
    outcomes = [trees.digest(trees.take(batch.reset(seed)[0], others))]
    for action in actions:
        observations, rewards, terminated, truncated, _ = batch.step(action)
        has_ended = np.any(terminated) or np.any(truncated)
        outcomes.append(trees.digest(trees.take(rewards if has_ended else (observations, rewards), others)))
        if has_ended:
            break
    return tuple(outcomes)
