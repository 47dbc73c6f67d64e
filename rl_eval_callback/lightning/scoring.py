"""One `trainer.validate` or `trainer.test`: score the loaded weights, with the statistics that go with them."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from rl_eval_callback.checkpoints.rebuilding import expected_opening, rebuild
from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.lightning import private, survey
from rl_eval_callback.lightning.backlog import Backlog
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.opening import refuse_damaged_checkpoint
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.lightning.publisher import Publisher
from rl_eval_callback.lightning.ranks import ranks_of
from rl_eval_callback.lightning.view import ModuleView, WeightsContext
from rl_eval_callback.normalizers import stored_statistics, take_statistics
from rl_eval_callback.results import EvalResult
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support.foreign import is_env
from rl_eval_callback.support.generators import kept_generators


class Scoring:
    def __init__(
        self, trainer: Trainer, module: Module, config: Config, known: WeightsContext | None, held_out: bool
    ) -> None:
        """`known` is what this callback has learned before, which holds only if the weights are still the same."""
        settings = config.settings.held_out() if held_out else config.settings
        prefix = f"{config.prefix}_test" if held_out else config.prefix
        self._config = replace(config, prefix=prefix, settings=settings, background=False)
        self._trainer, self._module = trainer, module
        self._stored: Mapping[str, Any] | None = None
        self.known = known
        self.result: EvalResult | None = None

    def resume(self, state: Mapping[str, Any]) -> None:
        self._stored = state

    def play(self) -> None:
        trainer, config = self._trainer, self._config
        view = ModuleView(trainer, self._module, config)
        view.in_validation, view.takes_average = trainer.validating, trainer.validating or self._stored is not None
        refuse_damaged_checkpoint(trainer)
        state = self._stored
        known = self.known = self._recall(view) if state is None else self._rebuild(view, state)
        opening = state and expected_opening(state, config.stored())
        if known.statistics is not None:
            view.config = replace(config, normalizer=known.statistics)
        with kept_generators(), closing(Dispatcher(config.env, config.settings)) as dispatcher, ExitStack() as stack:
            publisher = Publisher(trainer, config, None, stack, known.fit)
            backlog = Backlog(view, dispatcher, ranks_of(trainer), publisher)
            backlog.add(known.step, private.Counters(trainer).logger_step(), known.clips, opening=opening or None)
            publisher.reports.finish()
        self.result, self._outputs = publisher.result, private.evaluation_outputs(trainer)

    def add_to_results(self) -> None:
        """Add our metrics to what the loop returns.

        Lightning has logged its own by now, so ours are not logged twice.
        """
        assert self.result is not None
        for output in self._outputs:
            output.update({f"{self._config.prefix}/{name}": value for name, value in self.result.metrics.items()})

    def _recall(self, view: ModuleView) -> WeightsContext:
        """What goes with the module's weights, where no checkpoint was loaded."""
        weights = view.weights_fingerprint()
        if self.known is not None and self.known.weights == weights:
            return self.known
        self._warn_of_blank_statistics()
        return WeightsContext(weights, self._step(view), self.known and self.known.clips, None)

    def _rebuild(self, view: ModuleView, state: Mapping[str, Any]) -> WeightsContext:
        """Restore the module from a checkpoint's state, and return what goes with its weights."""
        config, checks = self._config, Checks(self._config.settings.skip_checks)
        stored = state["normalizer"] if config.normalizer is not None else None
        statistics = stored and stored_statistics(stored)
        played = replace(config, normalizer=statistics or config.normalizer)
        rebuild(state, view.target(), lambda: survey.agent_of(played, self._module, view.replacements()), checks)
        for note in checks.notes.values() if self._trainer.is_global_zero else ():
            warnings.warn(note, stacklevel=1)
        weights = view.weights_fingerprint()
        return WeightsContext(weights, state["step"], bool(state["clips"]), statistics, state.get("fit"))

    def _step(self, view: ModuleView) -> int:
        with suppress(EvalError):  # The counter may be set only when training starts.
            return view.checked_counter()
        return 0

    def _warn_of_blank_statistics(self) -> None:
        """Warn if the named env has learned nothing. That is right before training, but not for loaded weights."""
        named = select("normalizer", self._config.normalizer, self._module)
        statistics = take_statistics(named) if is_env(named) else None
        if statistics is not None and statistics.samples < (batch_size(named) or 1) + 1:
            warnings.warn(
                "The env that `normalizer` names has blank statistics. If these weights are trained, pass their "
                "checkpoint as `ckpt_path`, which holds the statistics that go with them.",
                stacklevel=1,
            )
