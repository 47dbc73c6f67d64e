"""Which of training's own wrappers change observations or actions? Listening on both sides of each one tells."""

import copy
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from rl_eval_callback.envs.layers import core_of, layers, remote_envs, sub_envs
from rl_eval_callback.envs.task import Task
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, patched
from rl_eval_callback.support.generators import kept_generators, seed_generators
from rl_eval_callback.support.walking.holders import ABSENT

_STEPS_OF_A_COPY = 64


class MethodHook:
    """Stands in for a method of an env, and tells what it is given and what it returns."""

    def __init__(self, env: Env, name: str, before: Callable[..., None], after: Callable[[Any], None]) -> None:
        self._env, self._name, self._method = env, name, getattr(env, name)
        self._before, self._after = before, after
        self.shadowed = vars(env).get(name, ABSENT)
        """What the instance itself held under that name."""
        self._home = os.getpid(), threading.get_ident()

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(patched(self._env, self._name, self))
        if "__getstate__" not in vars(self._env):
            stack.enter_context(patched(self._env, "__getstate__", partial(_state_without_hooks, self._env)))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._home != (os.getpid(), threading.get_ident()):
            return self._method(*arguments, **keywords)
        self._before(next(iter((*arguments, *keywords.values())), None))
        result = self._method(*arguments, **keywords)
        self._after(result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Give the plain method to a copy of the env that is made meanwhile."""
        return getattr, (self._env, self._name)


def _state_without_hooks(env: Env) -> Any:
    """The env's state for a shallow copy, as a look-ahead makes. With our hooks, that would step the original."""
    cls: Any = type(env)
    state = cls.__getstate__(env)
    if not isinstance(state, dict):
        return state
    plain = {}
    for name, value in state.items():
        while isinstance(value, MethodHook):
            value = value.shadowed
        if name != "__getstate__" and value is not ABSENT:
            plain[name] = value
    return plain


class WrapperListener:
    """Compares what goes in and out on both sides of each wrapper whose class does not tell what it does."""

    def __init__(self, env: Env, task: Task) -> None:
        self.env, self._task = env, task
        self._changing: set[str] = set()

    @property
    def task(self) -> Task:
        """The env's task, with each wrapper that was seen to change something marked as certain."""
        wrappers = (each._replace(certain=each.certain or each.name in self._changing) for each in self._task.wrappers)
        return replace(self._task, wrappers=tuple(wrappers))

    def listen(self, stack: ExitStack, env: Env = None) -> None:
        """Hook both sides of the wrappers in question until the stack closes, in this env or in a copy of it."""
        env = self.env if env is None else env
        uncertain = {each.name for each in self.task.wrappers if not each.certain}
        for chain in (layers(each) for each in (env, *sub_envs(env)[:1])):
            for wrapper, inner in pairwise(chain):
                if type(wrapper).__name__ in uncertain:
                    self._listen_around(wrapper, inner, stack)

    def play_a_copy(self) -> None:
        """Play a copy of the env, for one that training does not step in this process."""
        with suppress(Exception):
            self.play(self.env if remote_envs(self.env) else copy.deepcopy(self.env))

    def play(self, env: Env, **options: Any) -> None:
        """Play random actions, and listen. Of an env whose rows are in other processes, one row is built here."""
        with kept_generators(), ExitStack() as stack:
            if remote_envs(env):
                env = stack.enter_context(closing(core_of(env).env_fns[0]()))
            self.listen(stack, env)
            seed_generators(0)
            space = copy.deepcopy(env.action_space)
            space.seed(0)
            env.reset(seed=0, **copy.deepcopy(options))
            for _ in range(_STEPS_OF_A_COPY):
                if trees.flat_values(env.step(space.sample())[2:4]).any():
                    env.reset(**copy.deepcopy(options))

    def _listen_around(self, wrapper: Env, inner: Env, stack: ExitStack) -> None:
        outside: list[Any] = []
        inside: list[Any] = []

        def before(action: object) -> None:
            outside[:], inside[:] = [trees.flat_values(action)], []

        def after(transition: Any) -> None:
            outside.append(trees.flat_values(transition[0]))
            ended = trees.flat_values(transition[2:4]).any()  # It may have reset the env beneath.
            compared = 1 if ended else 2
            alike = len(inside) == 2 and all(
                one.shape == other.shape and trees.same(one.astype("f"), other.astype("f"))
                for one, other in zip(outside[:compared], inside, strict=False)
            )
            if inside and not alike and not (ended and len(inside) > 2):
                self._changing.add(type(wrapper).__name__)

        MethodHook(
            inner,
            "step",
            lambda action: inside.append(trees.flat_values(action)),
            lambda transition: inside.append(trees.flat_values(transition[0])),
        ).install(stack)
        MethodHook(wrapper, "step", before, after).install(stack)
