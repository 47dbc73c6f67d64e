"""Statistics inside the policy that no state dict holds: into our state, and back for scoring a checkpoint."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_eval_callback.checkpoints import stored_values
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.private import Module
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support.generators import kept_generators


class PolicyArrays:
    """Only those that training has changed are stored, so that a constructor may still choose the others."""

    def __init__(self, config: Config, module: Module) -> None:
        self._config, self._module = config, module
        self._at_first = self._now()

    def changed(self) -> dict[str, Any]:
        arrays = self._now().items()
        return {path: each for path, each in arrays if not stored_values.are_same(each, self._at_first.get(path, {}))}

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
