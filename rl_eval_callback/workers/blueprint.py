"""All that a worker needs to build the envs: their sources, the ids that the user registered, and their settings."""

import pickle
import sys
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace

import gymnasium as gym

from rl_eval_callback.envs.source import EnvSource, portable
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.globals import Globals

Sources = dict[str | None, EnvSource]


def blueprint_of(sources: Sources, configuration: Globals) -> bytes:
    if not all(source.owned for source in sources.values()):
        raise EvalError(
            "Workers build their own envs, so `num_workers`, `backend='ray'` and `background` need an env id or a "
            "factory, not an env that is already built."
        )
    registry = {}
    for name, spec in gym.registry.items() if any(source.factory for source in sources.values()) else ():
        with suppress(Exception):  # If the factory needs this one, Gymnasium says so in the worker.
            registry[name] = pickling.dumps(portable(spec))
    cuda = sys.modules["torch"].cuda
    try:
        return bytes(
            pickling.dumps((sources, registry, cuda.is_initialized() and cuda.current_device(), configuration))
        )
    except Exception as error:
        raise EvalError(
            f"The env factory cannot be sent to a worker. Let it hold only plain data. ({quote(error)})"
        ) from error


def sources_in(blueprint: bytes) -> Sources:
    sources, registry, gpu, configuration = pickle.loads(blueprint)
    for_good = ExitStack()
    configuration.apply(for_good)
    if gpu:  # A rank's workers use that rank's GPU.
        import torch

        torch.cuda.set_device(gpu % max(torch.cuda.device_count(), 1) if torch.cuda.is_available() else -1)
    # A package that the factory imports later registers these ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, spec in registry.items():
        with suppress(Exception):
            gym.registry[name] = pickle.loads(spec)
    return {name: replace(each, configure=lambda: configuration.apply(for_good)) for name, each in sources.items()}
