"""The statistics that Lightning's own checkpoint lacks: into our state, and back into the module on a resume."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_eval_callback import stored_values, trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.generators import kept_generators
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.private import Module
from rl_eval_callback.normalizers import stored_statistics, take_statistics
from rl_eval_callback.normalizers.called import entry_point
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.selectors import select


class ResumedNormalizer:
    """The state of a checkpoint's normalizer, until the one that `normalizer` names has it back."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = dict(state)
        self._statistics = stored_statistics(state)
        self._restored: object = None

    def restore(self, config: Config, module: Module) -> bool:
        """False while there is nothing to take it. Until training has started, the module may replace what did."""
        try:
            named = select("normalizer", config.normalizer, module)
        except EvalError:
            return False
        own, stored = take_statistics(named), self._statistics
        if stored is not None and own is not None and own is not named:
            if not stored.samples or own.samples < 0.999 * stored.samples:  # Not if it has seen as much.
                stored.restore(named)
        elif stored is None and own is None and named is not None:
            # A function of the module gives a new closure each time, over the same statistics.
            if self._restored is None or (isinstance(config.normalizer, str) and named != self._restored):
                stored_values.resume(self.state["values"], entry_point(named))
            self._restored = named
        return True


class PolicyArrays:
    """Statistics inside the policy that no state dict holds. Only those that training has changed are stored."""

    def __init__(self, config: Config, module: Module) -> None:
        self._config, self._module = config, module
        self._at_first = self._now()

    def changed(self) -> dict[str, Any]:
        arrays = self._now().items()
        return {path: each for path, each in arrays if not trees.same(each, self._at_first.get(path, {}))}

    def untrained(self) -> dict[str, Any]:
        return {path: self._at_first[path] for path in self.changed() if path in self._at_first}

    def _now(self) -> dict[str, Any]:
        with suppress(Exception), kept_generators():  # The policy may not exist yet. The evaluation reports faults.
            return stored_values.arrays_of(_acting_code(self._config, self._module))
        return {}


def restore_policy_arrays(arrays: Mapping[str, Any], config: Config, module: Module) -> None:
    if arrays:
        stored_values.restore_arrays(arrays, _acting_code(config, module))


def _acting_code(config: Config, module: Module) -> object:
    return Agent.of(module if config.policy is None else select("policy", config.policy, module)).entry_points()
