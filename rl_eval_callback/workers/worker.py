"""The worker's side, the same for local processes and Ray actors."""

import pickle
import sys
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import torch

from rl_eval_callback.envs.source import EnvSource, portable
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.rollout.observers import OnProgress
from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.workers.in_process import InProcess
from rl_eval_callback.workers.snapshot import configuration_of

SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def blueprint(suite: Suite) -> bytes:
    """All that a worker needs to build its envs, including the ids that the user's script registered."""
    if not suite.owned:
        raise EvalError(
            "Workers build their own envs, so `num_workers`, `backend='ray'` and `background` need an env id or a "
            "factory, not an env that is already built."
        )
    registry, sources = {}, suite.sources.values()
    for name, spec in gym.registry.items() if any(source.factory for source in sources) else ():
        with suppress(Exception):  # If the factory needs this one, Gymnasium says so in the worker.
            registry[name] = cloudpickle.dumps(portable(spec))
    builders = [(_builder(source), source.settings.reset_options) for source in sources]
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        return bytes(cloudpickle.dumps((suite, registry, gpu, configuration_of(builders))))
    except Exception as error:
        raise EvalError(
            f"The env factory cannot be sent to a worker. Let it hold only plain data. ({quote(error)})"
        ) from error


def _builder(source: EnvSource) -> Any:
    entry_point = source.spec.entry_point if source.spec else source.factory
    if not isinstance(entry_point, str):
        return entry_point
    module, _, name = entry_point.partition(":")
    # Only an imported module can hold run-time settings, so do not import it.
    return getattr(sys.modules.get(module), name, None)


class Worker:
    def __init__(self, blueprint: bytes) -> None:
        self._blueprint = blueprint
        self._runner: InProcess | None = None

    def run(self, payload: bytes, job: Job, on_progress: OnProgress) -> Outcome | Failure:
        try:
            return self._opened().submit(payload, job).result(on_progress)
        except Exception as error:
            return Failure.of(error)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()

    def _opened(self) -> InProcess:
        if self._runner is None:
            suite, registry, gpu, configuration = pickle.loads(self._blueprint)
            configuration.apply(ExitStack())  # For the worker's whole life.
            if 0 < gpu < torch.cuda.device_count():  # A rank's workers use that rank's GPU.
                torch.cuda.set_device(gpu)
            # A package that the factory imports later registers these ids again.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            for name, spec in registry.items():
                with suppress(Exception):
                    gym.registry[name] = pickle.loads(spec)
            self._runner = InProcess(suite)
        return self._runner
