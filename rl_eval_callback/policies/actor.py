"""A policy with its normalizer, tried out on the first observations and then called once for each batch."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.envs.protocol import Actions, Rows, locate
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.policies import choosing, vetting
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.pinning import switch_off_updates
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.shortcuts import take_shortcuts
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.settings import Settings


class Actor:
    """Lives for one evaluation, inside its isolation."""

    def __init__(
        self,
        subject: Subject,
        rows: Rows,
        settings: Settings,
        normalize: Callable[[Any], Any] | None,
        threads: int,
        stack: ExitStack,
    ) -> None:
        """`normalize` is applied to the env's observations before anything else. `threads` is how many we may use."""
        switch_off_updates(subject.reach, stack)
        self._rows, self._settings, self._normalize = rows, settings, normalize
        self._threads, self._stack = threads, stack
        self._calls = subject.calls(settings.deterministic)
        self._pipeline = Pipeline(subject, self._calls[0])
        self._tried = self._checks_every_step = False
        self._state: Any = None
        self.recurrent = self._calls[0].recurrent

    def begin_round(self, seed: int) -> None:
        self._state = None
        if not self._tried:
            with kept_generators(self._pipeline.subject.reach.generators):
                self._try_out(*self._observe())
            self._tried = True
        self._pipeline.seed(seed)

    def act(self) -> Actions:
        observations, mask = self._observe()
        answer = self._pipeline.answer
        try:
            check = answer(trees.copied(observations), self._state, mask)[0] if self._checks_every_step else None
            actions, self._state = answer(observations, self._state, mask)
        except EvalError:
            raise
        except Exception as error:
            index, steps = next(iter(self._rows.running().items()))
            where = locate(index, self._settings.seed, steps + 1)
            raise EvalError(f"The policy, on the batch that holds {where}, raised {quote(error)}") from error
        if check is not None and not vetting.agree(check, actions):
            raise vetting.samples(self._pipeline)
        return actions

    def finish(self) -> None:
        self._pipeline.pins.refuse_late_movement()

    def describe_policy(self) -> str:
        return f"{self._pipeline.call.description}, taking {self._pipeline.reading.description}"

    def describe_normalizer(self) -> str | None:
        pipeline = self._pipeline
        if pipeline.normalizer is None:
            return None
        inside = ", which the policy applies itself" if pipeline.inputs.normalizer is None else ""
        return f"{pipeline.normalizer.description}, {'pinned' if pipeline.pins.pinned else 'frozen'}{inside}"

    def _observe(self) -> tuple[Any, Any]:
        observations, pipeline = self._rows.observations(), self._pipeline
        if self._normalize is not None:
            observations = self._normalize(observations)
        return observations, pipeline.inputs.plain(self._rows.masks()) if pipeline.call.takes_mask else None

    def _try_out(self, observations: Any, mask: Any) -> None:
        pipeline, rows, deterministic = self._pipeline, self._rows, self._settings.deterministic
        pipeline.subject.training.check_observations(observations)
        choosing.choose(pipeline, self._calls, Reader(rows.count, deterministic), rows.action_space, observations, mask)
        first, self._checks_every_step = vetting.vet(pipeline, rows.count, deterministic, observations, mask)
        # The shortcuts stay only if they change nothing: a policy may hook or swap its layers as it runs.
        with ExitStack() as shortcuts, suppress(Exception):
            taken = take_shortcuts(pipeline.subject.reach.modules, rows.count, self._threads, shortcuts)
            if taken and trees.same(first, pipeline.trial(observations, mask)):
                self._stack.enter_context(shortcuts.pop_all())
        arrays = pipeline.reading.read_arrays
        if arrays and isinstance(trees.first_leaf(observations), np.ndarray) and not self._checks_every_step:
            pipeline.reading = replace(pipeline.reading, read=arrays)
