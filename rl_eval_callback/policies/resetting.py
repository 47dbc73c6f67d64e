"""Find the `reset()` that blanks a policy's memory, and keep it away from training's env."""

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

from torch import nn

from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.journal import other_threads_run_user_code
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.tracing import Trace
from rl_eval_callback.policies.trials import Trials, agree
from rl_eval_callback.support.foreign import is_env, is_required, parameters_of, patched
from rl_eval_callback.support.walking.code import names_in
from rl_eval_callback.support.walking.holders import ABSENT
from rl_eval_callback.support.walking.structure import Structure


class _ReachedAnEnv(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


@contextmanager
def envs_blocked(agent: Agent, caller: str) -> Iterator[None]:
    """While this thread runs code that we only guess to be harmless."""
    thread = threading.get_ident()

    def blocked(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() == thread:
                raise _ReachedAnEnv(path)
            return method(*arguments, **keywords)

        return call

    with ExitStack() as stack:
        for path, env in agent.structure.envs:
            for layer in all_layers(env):
                for name in ("reset", "step"):
                    stack.enter_context(patched(layer, name, blocked(path, getattr(layer, name))))
        try:
            yield
        except _ReachedAnEnv as reached:
            raise EvalError(f"{caller} resets or steps the env in `{reached}`, which is training's") from None


def has_reset(owner: object) -> bool:
    reset = getattr(owner, "reset", None) if not is_env(owner) else None
    return (
        callable(reset)
        and not isinstance(reset, nn.Module)
        and not any(map(is_required, parameters_of(reset).values()))
    )


@dataclass(frozen=True)
class Reset:
    """Calls one object's `reset()`, with training's envs blocked."""

    owner: Any
    agent: Agent

    def __call__(self) -> None:
        with envs_blocked(self.agent, f"{type(self.owner).__name__}.reset()"):
            self.owner.reset()


def owners_with_reset(agent: Agent, places: Iterable[Place], error: BaseException | None = None) -> list[object]:
    """The policy itself if it has one; else the outermost object around each place, or around the code that raised."""
    if has_reset(agent.owner):
        return [agent.owner]
    chains = [agent.structure.owners_of(place.owner) for place in places]
    if error is not None:
        selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        chains.append([each for each in selves if each in agent.structure])
    found = (next(filter(has_reset, chain), None) for chain in chains)
    return list({id(owner): owner for owner in found if owner is not None}.values())


def try_reset(trials: Trials, owner: object) -> bool:
    """Call it once, under watch. False if it raises, reaches an env or touches the weights."""
    pipeline, name = trials.pipeline, f"{type(owner).__name__}.reset()"
    try:
        with Trace(trials.journal, pipeline.adopt):
            trials.journal.guarding_large_arrays(Reset(owner, pipeline.agent))
    except Exception as error:
        trials.unblanked[name] = str(error) if isinstance(error, EvalError) else f"{name} raised {quote(error)}"
    if any(map(_is_weight, trials.journal.claim())):
        trials.unblanked[name] = f"{name} changes the weights"
    return name not in trials.unblanked


def blanks(trials: Trials, owner: object, places: list[Place]) -> bool:
    """Whether its `reset()` undoes, or drops, any of what the last call has left in these places."""
    values = [place.read() for place in places]
    if not try_reset(trials, owner):
        return False
    if not all(place.holds(value) for place, value in zip(places, values, strict=True)):
        return True
    held = Structure({"policy": trials.pipeline.agent.policy})
    containers = (place for place in places if place.record.contents in trials.pipeline.agent.structure)
    return any(place.record.contents not in held for place in containers)


def owners_written_once(trials: Trials) -> list[object]:
    """Those with memory that is written only at an episode's start, where training has written it already.

    The names in their `reset()` suggest which attributes to empty. The call must then fill one, and answer otherwise.
    """
    objects = (each for _, each in trials.pipeline.agent.structure.objects if hasattr(type(each), "reset"))
    # Another thread must not meet an attribute that we have emptied.
    owners = [each for each in objects if has_reset(each) and not other_threads_run_user_code()]
    return [each for each in owners if any(_is_refilled(trials, *entry) for entry in _ways_to_empty(trials, each))]


def _ways_to_empty(trials: Trials, owner: object) -> Iterator[tuple[Place, object]]:
    methods = [(name, each) for base in type(owner).__mro__ for name, each in vars(base).items()]
    names, count = {"reset"}, 0
    while count != (count := len(names)):  # It may leave the work to a base or a helper.
        names.update(*(names_in(each.__code__) for name, each in methods if name in names and isfunction(each)))
    for place in trials.journal.attributes_of(owner):
        value = place.saved
        if place.key in names and value is not None and not callable(value) and not is_env(value):
            yield from ((place, empty) for empty in (None, ABSENT))
            if isinstance(value, bool) or type(value) in (dict, list):
                yield place, value is False or type(value)()


def _is_refilled(trials: Trials, place: Place, empty: object) -> bool:
    journal, ours = trials.journal, dict(trials.journal.ours)
    journal.rewind()
    place.write(copy(empty) if isinstance(empty, dict | list) else empty)
    try:
        differs = not agree(trials.call().actions_and_scores(), trials.first.actions_and_scores())
        return differs and (type(place.read()) is not type(empty) or place.read() != empty)
    except Exception:
        return False
    finally:
        journal.rewind([*journal.ours, place])
        journal.ours = ours


def use_resets(trials: Trials, owners: list[object]) -> bool:
    """From now on, call theirs too before each round. False if none of them is new and can be used."""
    pipeline = trials.pipeline
    before = pipeline.resets
    for owner in owners:
        if not any(owner is reset.owner for reset in pipeline.resets) and try_reset(trials, owner):
            pipeline.resets = [*pipeline.resets, Reset(owner, pipeline.agent)]
    return pipeline.resets is not before


def _is_weight(place: Place) -> bool:
    return any(
        isinstance(value, nn.Parameter) and value.requires_grad for value in (place.record.contents, place.saved)
    )
