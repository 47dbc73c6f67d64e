"""All that a worker needs to build the envs: their sources, the ids that the user registered, and their settings."""

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import gymnasium as gym

from rl_eval_callback.envs.source import EnvSource, portable
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.globals import Globals

Sources = dict[str | None, EnvSource]


def blueprint_of(sources: Sources, configuration: Globals, dumps: Callable[[object], bytes]) -> bytes:
    """`dumps` pickles the sources."""
    if not all(source.owned for source in sources.values()):
        raise EvalError(
            "Workers build their own envs, so `num_workers`, `backend='ray'` and `background` need an env id or a "
            "factory, not an env that is already built."
        )
    specs = gym.registry if any(source.factory for source in sources.values()) else {}
    registry = {}
    for name, spec in specs.items():
        with suppress(Exception):  # If the factory needs this one, Gymnasium says so in the worker.
            registry[name] = pickling.dumps(portable(spec))
    cuda = sys.modules["torch"].cuda
    gpu = cuda.current_device() if cuda.is_initialized() else None
    try:
        return dumps((sources, registry, gpu, os.getcwd(), configuration))
    except Exception as error:
        raise EvalError(
            f"The env factory cannot be sent to a worker. Let it hold only plain data. ({quote(error)})"
        ) from error


def sources_in(blueprint: bytes, stack: ExitStack) -> Sources:
    """The settings hold until the stack closes."""
    sources, registry, gpu, folder, configuration = pickling.loads(blueprint)
    with suppress(OSError):  # Another node need not have it.
        os.chdir(folder)
    configuration.apply(stack, imports=False)
    if gpu:  # A rank's workers use that rank's GPU.
        import torch

        torch.cuda.set_device(gpu % max(torch.cuda.device_count(), 1) if torch.cuda.is_available() else -1)
    # A package that the factory imports later registers these ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, spec in registry.items():
        with suppress(Exception):
            gym.registry[name] = pickle.loads(spec)
    configure = partial(configuration.apply, stack, imports=True)
    return {name: replace(each, configure=configure) for name, each in sources.items()}
