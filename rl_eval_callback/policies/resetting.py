"""Find the `reset()` that blanks a policy's memory, and keep it away from training's env."""

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.foreign import is_env, is_required, parameters_of, patched
from rl_eval_callback.isolation.records import Place
from rl_eval_callback.isolation.structure import Structure
from rl_eval_callback.isolation.tracing import Trace
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.policies.trials import Trials


class _ReachedAnEnv(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


@contextmanager
def envs_blocked(subject: Subject, caller: str) -> Iterator[None]:
    """While this thread runs code that we only guess to be harmless."""
    thread = threading.get_ident()

    def blocked(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() == thread:
                raise _ReachedAnEnv(path)
            return method(*arguments, **keywords)

        return call

    with ExitStack() as stack:
        for path, env in subject.structure.envs:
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
    owner: Any
    subject: Subject

    def __call__(self) -> None:
        with envs_blocked(self.subject, f"{type(self.owner).__name__}.reset()"):
            self.owner.reset()


def owners_with_reset(subject: Subject, places: Iterable[Place], error: BaseException | None = None) -> list[object]:
    """The policy itself if it has one; else the outermost object around each place, or around the code that raised."""
    if has_reset(subject.owner):
        return [subject.owner]
    chains = [subject.structure.owners_of(place.owner) for place in places]
    if error is not None:
        selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        chains.append([each for each in selves if each in subject.structure])
    found = (next(filter(has_reset, chain), None) for chain in chains)
    return list({id(owner): owner for owner in found if owner is not None}.values())


def try_reset(trials: Trials, owner: object) -> bool:
    """Call it once, under watch. False if it raises, reaches an env or touches the weights."""
    pipeline, name = trials.pipeline, f"{type(owner).__name__}.reset()"
    try:
        with Trace(trials.journal, pipeline.adopt):
            trials.journal.guarding_large_arrays(Reset(owner, pipeline.subject))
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
    held = Structure({"policy": trials.pipeline.subject.policy})
    containers = (place for place in places if place.record.contents in trials.pipeline.subject.structure)
    return any(place.record.contents not in held for place in containers)


def use_resets(trials: Trials, owners: list[object]) -> bool:
    """From now on, call theirs before each round. False if there is none that can be used."""
    pipeline = trials.pipeline
    pipeline.resets = [Reset(owner, pipeline.subject) for owner in owners if try_reset(trials, owner)]
    return bool(pipeline.resets)


def _is_weight(place: Place) -> bool:
    return any(
        isinstance(value, nn.Parameter) and value.requires_grad for value in (place.record.contents, place.saved)
    )
