"""Experiments for the checks of an env. Each gives evidence, and a `Judge` says what it means."""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple, Protocol

import numpy as np

from rl_eval_callback.envs.description import generator_states, generators_of
from rl_eval_callback.envs.replay import EnvCopy, Recording, Transcript
from rl_eval_callback.errors import Checks
from rl_eval_callback.support import trees
from rl_eval_callback.support.entries import Path
from rl_eval_callback.support.generators import generator_fingerprint, kept_generators, seed_generators
from rl_eval_callback.support.trees import Tree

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
