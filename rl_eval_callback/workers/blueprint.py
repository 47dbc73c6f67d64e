"""All that a worker needs to build the envs: their sources, the ids that the user registered, and their settings."""

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import gymnasium as gym

from rl_eval_callback.envs.source import EnvSource, portable
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.support.entries import Entries
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.globals import Globals
from rl_eval_callback.workers.watched import Watched

Sources = dict[str | None, EnvSource]


def _current_gpu() -> int | None:
    cuda = sys.modules["torch"].cuda
    return cuda.current_device() if cuda.is_initialized() else None


@dataclass(frozen=True)
class Blueprint:
    """The envs' sources with the process-wide state that they read.

    It is made by the trainer, and opened in a worker.
    """

    sources: Sources
    globals: Globals
    watched: Watched
    entries: Entries
    """The watched values as the trainer has them. A worker compares two blueprints by these."""
    registry: dict[str, bytes] = field(default_factory=dict)
    gpu: int | None = field(default_factory=_current_gpu)
    folder: str = field(default_factory=os.getcwd)

    def pickled(self, dumps: Callable[[object], bytes]) -> bytes:
        if not all(source.owned for source in self.sources.values()):
            raise EvalError(
                "Workers build their own envs, so `num_workers`, `backend='ray'` and `background` need an env id or a "
                "factory, not an env that is already built."
            )
        specs = gym.registry if any(source.factory for source in self.sources.values()) else {}
        whole = replace(self, registry={})
        for name, spec in specs.items():
            with suppress(Exception):  # If the factory needs this one, Gymnasium says so in the worker.
                whole.registry[name] = pickling.dumps(portable(spec))
        with suppress(Exception):
            return dumps(whole)
        try:  # Watching only spares the worker needless builds, so it is no reason to refuse.
            return dumps(replace(whole, watched=replace(self.watched, getters={})))
        except Exception as error:
            raise EvalError(
                f"The env factory cannot be sent to a worker. Let it hold only plain data. ({quote(error)})"
            ) from error

    @classmethod
    def opened(cls, pickled: bytes) -> Self:
        """Unpickle a blueprint, and give this process the trainer's folder, GPU and registered ids."""
        blueprint: Self = pickling.loads(pickled)
        with suppress(OSError):  # Another node need not have it.
            os.chdir(blueprint.folder)
        if blueprint.gpu:  # A rank's workers use that rank's GPU.
            import torch

            count = max(torch.cuda.device_count(), 1)
            torch.cuda.set_device(blueprint.gpu % count if torch.cuda.is_available() else -1)
        # A package that the factory imports later registers these ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for name, spec in blueprint.registry.items():
            with suppress(Exception):
                gym.registry[name] = pickle.loads(spec)
        return blueprint
