"""One `trainer.validate` or `trainer.test`: score the loaded weights, with the statistics that go with them."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from rl_eval_callback.checkpoints import CALLED, stored_values
from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.backlog import Backlog
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.policy_arrays import restore_policy_arrays
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.lightning.publisher import Publisher
from rl_eval_callback.lightning.ranks import ranks_of
from rl_eval_callback.lightning.view import ModuleView, WeightsContext
from rl_eval_callback.normalizers import stored_statistics, take_statistics
from rl_eval_callback.normalizers.called import entry_point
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
        known = self.known = self._recall(view)
        if known.statistics is not None:
            view.config = replace(config, normalizer=known.statistics)
        with kept_generators(), closing(Dispatcher(config.env, config.settings)) as dispatcher, ExitStack() as stack:
            publisher = Publisher(trainer, config, None, stack)
            backlog = Backlog(view, dispatcher, ranks_of(trainer), publisher)
            backlog.add(known.step, private.Counters(trainer).logger_step(), known.clips)
            publisher.reports.finish()
        self.result, self._outputs = publisher.result, private.evaluation_outputs(trainer)

    def add_to_results(self) -> None:
        """After Lightning has logged its own, since ours have reached the loggers already."""
        assert self.result is not None
        for output in self._outputs:
            output.update({f"{self._config.prefix}/{name}": value for name, value in self.result.metrics.items()})

    def _recall(self, view: ModuleView) -> WeightsContext:
        weights, state = view.weights_fingerprint(), self._stored
        untrained = {} if self.known is None else self.known.untrained_arrays
        if state is None:
            if self.known is not None and self.known.weights == weights:
                return self.known
            self._warn_of_blank_statistics()
            return WeightsContext(weights, self._step(view), self.known and self.known.clips, None, untrained)
        restore_policy_arrays({**untrained, **state["policy_arrays"]}, self._config, self._module)
        stored = state["normalizer"] if self._config.normalizer is not None else None
        if stored is not None and stored["kind"] == CALLED:
            named = select("normalizer", self._config.normalizer, self._module)
            stored_values.restore(stored["values"], entry_point(named), view.replacements())
        return WeightsContext(
            weights, state["step"], bool(state["clips"]), stored and stored_statistics(stored), untrained
        )

    def _step(self, view: ModuleView) -> int:
        with suppress(EvalError):  # The counter may be set only when training starts.
            return view.checked_counter()
        return 0

    def _warn_of_blank_statistics(self) -> None:
        """Right for a module that has yet to be trained, and wrong for one from `load_from_checkpoint`."""
        named = select("normalizer", self._config.normalizer, self._module)
        statistics = take_statistics(named) if is_env(named) else None
        if statistics is not None and statistics.samples < (batch_size(named) or 1) + 1:
            warnings.warn(
                "The env that `normalizer` names has blank statistics. If these weights are trained, pass their "
                "checkpoint as `ckpt_path`, which holds the statistics that go with them.",
                stacklevel=1,
            )
