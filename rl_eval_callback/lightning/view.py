"""The module as the callback reads it: its counter, its agent, its statistics and whether they have moved."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from rl_eval_callback.checkpoints.learned.target import Target
from rl_eval_callback.envs.task import Training
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private, survey
from rl_eval_callback.lightning.averaging import scored_tensors
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.normalizers import take_statistics
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_library_class, is_a, uncompiled
from rl_eval_callback.support.walking.structure import Structure

_LARGEST_STATISTIC = 2**22
_STATISTIC = re.compile(r"_?(running_|obs_)?(mean|var)")


class WeightsContext(NamedTuple):
    """What goes with one set of weights, beyond the module itself."""

    weights: list[int]
    step: int
    clips: bool | None
    statistics: EnvStatistics | None
    fit: str | None = None
    """The id of the fit that trained them."""


class ModuleView:
    """Reads the module. Only `agent` raises for a bad selector, so that the evaluation reports it, on every rank."""

    def __init__(self, trainer: Trainer, module: Module, config: Config) -> None:
        self.trainer, self.module, self.config = trainer, module, config
        self.counter = _counter_reader(config.step_counter, module) or private.Counters(trainer).global_step
        self.training = Training()
        self._is_surveyed = False
        self.in_validation = False
        """Whether Lightning's validation loop has swapped averaged weights in."""
        self.takes_average = True
        self.resumed_statistics: EnvStatistics | None = None
        """The statistics in the checkpoint that is resumed, until the training env has them back."""

    def restore_statistics(self, has_started: bool = False) -> None:
        """Give the resumed statistics to the env that `normalizer` names, unless it has already seen as much.

        Until training has started, that env may not exist yet or may be replaced, so the statistics are kept.
        """
        if (stored := self.resumed_statistics) is None:
            return
        try:
            named = select("normalizer", self.config.normalizer, self.module)
        except EvalError:
            return
        own, self.resumed_statistics = take_statistics(named), None if has_started else stored
        if own is not None and own is not named and (not stored.samples or own.samples < 0.999 * stored.samples):
            stored.restore(named)

    def replacements(self) -> Replacements:
        """The tensors to score in place of the module's own."""
        return scored_tensors(self.trainer, self.module, self.in_validation) if self.takes_average else {}

    def scored_state_dict(self) -> dict[str, Any]:
        replacements, tensors = self.replacements(), self.module.state_dict(keep_vars=True)
        state: dict[str, Any] = self.trainer.strategy.lightning_module_state_dict()
        return {name: replacements.get(id(tensors.get(name)), value) for name, value in state.items()}

    def checked_counter(self) -> int:
        found = select("step_counter", self.config.step_counter, self.module)
        try:
            return self.counter()
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise EvalError(f"`step_counter` must give a number of steps, but gives {found!r}.") from error

    def agent(self) -> Agent:
        agent = survey.agent_of(self.config, self.module, self.replacements())
        if not self._is_surveyed:
            self.training, self._is_surveyed = survey.surveyed(agent, self.config, self.module, *self.data()), True
        agent.training = self.training
        return agent

    def holds_training_env(self) -> bool:
        with suppress(EvalError):
            if not self._is_surveyed:
                self.agent()
        return bool(self.training.tasks)

    def held_envs(self, through_code: bool = False) -> list[tuple[str, Env]]:
        return survey.held_envs(self.module, *self.data(), through_code=through_code)

    @property
    def is_compiled(self) -> bool:
        """Whether the training step itself is compiled."""
        step = self.module.training_step
        return uncompiled(getattr(step, "__func__", step)) is not getattr(step, "__func__", step)

    def compiled_wrappers(self) -> list[nn.Module] | None:
        """The module's `torch.compile` wrappers; None if nothing in it is compiled."""
        if not survey.Survey({"module": self.module}).compiled:
            return None
        return [each for each in self.module.modules() if uncompiled(each) is not each]

    def is_initialised(self, before_first_batch: bool) -> bool:
        """Whether the policy has no lazy parameters and, before the first batch, no statistics that are still None."""
        with suppress(EvalError):
            reach = survey.agent_of(self.config, self.module).reach()
            if any(map(trees.is_lazy, reach.arrays())):
                return False
            return not before_first_batch or not _has_blank_statistics(reach)
        return True

    def target(self) -> Target:
        config = self.config
        return Target(
            self.module, config.policy, config.normalizer, self.replacements(), self.trainer.strategy.root_device
        )

    def env_statistics(self) -> EnvStatistics | None:
        """The training env's statistics as they are now, or as they will be once a resume has given them back."""
        with suppress(EvalError):
            return self.resumed_statistics or take_statistics(select("normalizer", self.config.normalizer, self.module))
        return None

    def hold_env_statistics(self) -> None:
        """From here on, use the training env's statistics as they are now."""
        if (statistics := self.env_statistics()) is not None:
            self.config = replace(self.config, normalizer=statistics)

    def weights_fingerprint(self) -> list[int]:
        """A checksum of each tensor. Summing its bits as integers is exact and fast."""
        return list(map(_bit_sum, self._weights()))

    def weights_at_a_glance(self) -> list[object]:
        """A few values of each tensor. Reading all of a large model would add a tenth to the time of saving it."""
        dense = (each.detach() for each in self._weights() if size_of(each))
        return [
            each.as_strided((min(each.shape[-1], 4),), each.stride()[-1:]).tolist() if each.ndim else each.item()
            for each in dense
        ]

    def _weights(self) -> list[torch.Tensor]:
        module = self.module
        buffers = [each for each in module.buffers() if not trees.is_lazy(each) and each.numel() <= _LARGEST_STATISTIC]
        replacements = self.replacements()
        return [replacements.get(id(each), each) for each in (*module.parameters(), *buffers)]

    def data(self) -> list[object]:
        """What holds training's envs and data, beside the module."""
        datasets = (getattr(loader, "dataset", loader) for loader in private.training_loaders(self.trainer))
        return [self.trainer.datamodule, *datasets]


def _has_blank_statistics(structure: Structure) -> bool:
    """Whether an attribute named like a mean or a variance is None. That only delays the first score by one batch."""
    return any(
        value is None and _STATISTIC.fullmatch(name)
        for _, owner in structure.objects
        if not has_library_class(owner) and not is_a(owner, "LightningModule")
        for table in (getattr(owner, "__dict__", {}), owner._buffers if isinstance(owner, nn.Module) else {})
        for name, value in table.items()
    )


def _bit_sum(tensor: torch.Tensor) -> int:
    if trees.is_lazy(tensor) or tensor.layout != torch.strided:
        return 0
    words = torch.int32 if tensor.element_size() >= 4 else torch.uint8
    return int(tensor.detach().contiguous().reshape(-1).view(words).sum(dtype=torch.int32))


def _counter_reader(selector: Any, module: Module) -> Callable[[], int] | None:
    if selector is None:
        return None
    read = attrgetter(selector) if isinstance(selector, str) else selector
    return lambda: int(value() if callable(value := read(module)) else value)
