"""Find a wrapper of the env that calls the named normalizer itself. Observations would then be normalized twice."""

import copy
from inspect import isfunction, ismethod
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from rl_eval_callback.envs.layers import layers, sub_envs
from rl_eval_callback.envs.wrappers import may_change_observations
from rl_eval_callback.support import trees
from rl_eval_callback.support.calls import hearing_calls
from rl_eval_callback.support.foreign import Env, patched, uncompiled
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.walking.holders import View
from rl_eval_callback.support.walking.structure import Structure


class _Entered(BaseException):
    """Ends the trial before the normalizer's first line, which may update its statistics."""


class _Entry(NamedTuple):
    """What identifies a call of the normalizer: its code, and the values that are bound to it."""

    code: CodeType
    bound: dict[str, Any]
    """Its `self`, its closure and a partial's keywords, by their names in that code."""
    owner: object

    def is_run_by(self, frame: FrameType) -> bool:
        """Whether the frame is such a call. Equal contents count too, since a worker's env holds a copy."""
        if frame.f_code != self.code:
            return False
        pairs = [(value, frame.f_locals.get(name)) for name, value in self.bound.items()]
        return all(ours is theirs or _contents(ours) == _contents(theirs) for ours, theirs in pairs)


def probe_wrappers(normalizer: Any, env: Env) -> Env | None:
    """Reset each wrapper that can reach the normalizer on a made-up observation, and give the one that calls it."""
    if (entry := _entry_of(normalizer)) is None:
        return None
    pairs = (pair for each in (env, *sub_envs(env)[:1]) for pair in pairwise(layers(each)))
    for wrapper, inner in pairs:
        may_call = may_change_observations(wrapper, inner) and _reaches(wrapper, entry)
        if may_call and _probe_wrapper(wrapper, inner, entry):
            return wrapper
    return None


def _entry_of(normalizer: Any) -> _Entry | None:
    function, bound = uncompiled(getattr(normalizer, "func", normalizer)), dict(getattr(normalizer, "keywords", {}))
    if not isfunction(function) and not ismethod(function):
        function = function.forward if isinstance(function, nn.Module) else function.__call__
    if not hasattr(function, "__code__"):
        return None
    code, owner = function.__code__, getattr(function, "__self__", None)
    given = [*([] if owner is None else [owner]), *getattr(normalizer, "args", ())]
    bound |= zip(code.co_varnames[: code.co_argcount], given, strict=False)
    return _Entry(code, bound | View.of_closure(function).copy(), owner)


def _reaches(wrapper: Env, entry: _Entry) -> bool:
    reach = Structure({"wrapper": (vars(wrapper), type(wrapper))})
    holds_its_like = any(type(each) is type(entry.owner) for _, each in (*reach.objects, *reach.envs))
    return holds_its_like or any(each.__code__ == entry.code for each in reach.functions)


def _probe_wrapper(wrapper: Env, inner: Env, entry: _Entry) -> bool:
    def listen(frame: FrameType) -> None:
        if entry.is_run_by(frame):
            raise _Entered

    try:
        space = copy.deepcopy(inner.observation_space)
        space.seed(0)
        with kept_generators(), patched(inner, "reset", lambda **_: (space.sample(), {})), hearing_calls(listen):
            type(wrapper).reset(wrapper)
    except _Entered:
        return True
    except Exception:  # It may reject an observation that we made up.
        return False
    return False


def _contents(value: object) -> tuple[type, int]:
    holders = Structure({"": [value]}, through_code=False).holders
    return type(value), trees.digest([each.contents for each in holders])
