"""The module as the callback reads it: its counter, its subject, its statistics and whether they have moved."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from rl_eval_callback import trees
from rl_eval_callback.checkpoints import normalizer_state
from rl_eval_callback.envs.training import Training
from rl_eval_callback.errors import EvalError
from rl_eval_callback.isolation.state import LARGEST_STATE
from rl_eval_callback.lightning import survey, timing
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.normalizers import take_statistics
from rl_eval_callback.policies.pinning import is_uninitialised
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.selectors import select


class ModuleView:
    """Only `subject` raises for a bad selector, so that the evaluation reports it, and on every rank."""

    def __init__(self, trainer: Any, module: Any, config: Config) -> None:
        self._trainer, self._module, self._config = trainer, module, config
        self._training: Training | None = None
        self.counter = _counter_reader(config.step_counter, module, trainer.fit_loop.epoch_loop)

    def checked_counter(self) -> int:
        found = select("step_counter", self._config.step_counter, self._module)
        try:
            return self.counter()
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise EvalError(f"`step_counter` must give a number of steps, but gives {found!r}.") from error

    def subject(self) -> Subject:
        subject = survey.subject_of(self._config, self._module)
        if self._training is None:
            loaders = getattr(self._trainer.fit_loop._combined_loader, "flattened", ())
            datasets = (getattr(loader, "dataset", loader) for loader in loaders)
            self._training = survey.surveyed(subject, self._config, self._module, self._trainer.datamodule, *datasets)
        subject.training = self._training
        return subject

    def is_initialised(self, before_first_batch: bool) -> bool:
        with suppress(EvalError):
            return not is_uninitialised(survey.subject_of(self._config, self._module).reach, before_first_batch)
        return True

    def normalizer_state(self) -> dict[str, Any] | None:
        if self._config.normalizer is not None:
            with suppress(EvalError), timing.averaged_weights(self._trainer, self._module):
                return normalizer_state(select("normalizer", self._config.normalizer, self._module))
        return None

    def hold_env_statistics(self) -> None:
        """From here on, use the training env's statistics as they are now."""
        with suppress(EvalError):
            if (statistics := take_statistics(select("normalizer", self._config.normalizer, self._module))) is not None:
                self._config = replace(self._config, normalizer=statistics)

    def fingerprint(self) -> list[int]:
        """Changes with an optimizer step, a weight or a statistic. Summing bits as integers is exact and fast."""
        module, statistics = self._module, [leaf for _, leaf in trees.leaves(self.normalizer_state())]
        buffers = [each for each in module.buffers() if not trees.is_lazy(each) and each.numel() <= LARGEST_STATE]
        with timing.averaged_weights(self._trainer, module):
            return [self._trainer.global_step, *map(_bit_sum, (*module.parameters(), *buffers, *statistics))]


def _bit_sum(tensor: torch.Tensor) -> int:
    if trees.is_lazy(tensor) or tensor.layout != torch.strided:
        return 0
    words = torch.int32 if tensor.element_size() >= 4 else torch.uint8
    return int(tensor.detach().contiguous().reshape(-1).view(words).sum(dtype=torch.int32))


def _counter_reader(selector: Any, module: Any, loop: Any) -> Callable[[], int]:
    if selector is None:
        return lambda: loop.global_step
    read = attrgetter(selector) if isinstance(selector, str) else selector
    return lambda: int(value() if callable(value := read(module)) else value)
