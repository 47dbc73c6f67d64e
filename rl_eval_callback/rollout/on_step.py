"""Call the user's `on_step` with the `info` of each scored step."""

from copy import copy
from typing import Any

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.rollout.observers import Observer, OnStep
from rl_eval_callback.support import trees


class StepRelay:
    """Calls `on_step` once for each scored step, however often the evaluation starts over."""

    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step
        self._waiting: list[Any] | None = None
        self._told = self._given = 0

    def begin_try(self, waits: bool) -> None:
        """Begin another try. With `waits`, the infos are held back until the try is known to be the scored one."""
        self._waiting, self._given = [] if waits else None, 0

    def pass_on(self, info: Any) -> None:
        self._given += 1
        if self._waiting is not None:
            self._waiting.append(_kept(info))
        elif self._given > self._told:
            self._told = self._given
            self._on_step(info)

    def tell_what_waits(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for info in waiting[self._told :]:
            self._told += 1
            self._on_step(info)


def _kept(info: Any) -> Any:
    """A copy of the info, since an env may write its next step into the same containers and arrays."""
    if isinstance(info, dict):
        kept = copy(info)
        kept.update({key: _kept(value) for key, value in info.items()})
        return kept
    return list(map(_kept, info)) if type(info) is list else trees.copied(info)


class StepHook(Observer):
    """Passes on the `info` of each `env.step`."""

    def __init__(self, envs: EnvBatch, on_step: OnStep) -> None:
        self._envs, self._on_step = envs, on_step

    def observe(self, step: Step) -> None:
        for info in self._envs.infos(step, step.playing):
            self._on_step(info)
