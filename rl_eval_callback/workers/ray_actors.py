"""The same workers as Ray actors."""

import os
import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any, ClassVar
from unittest import mock

from rl_eval_callback.errors import EvalError
from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.pool import CLOSE_PATIENCE_S, Pool, WorkerDied
from rl_eval_callback.workers.worker import Worker, blueprint

_PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The second keeps Ray on the loopback interface on every platform."""


class RayPool(Pool):
    """Uses the Ray that is connected or that RAY_ADDRESS names. Otherwise it starts one, which the last pool stops."""

    _users: ClassVar[set["RayPool"]] = set()

    def __init__(self, suite: Suite, settings: Settings) -> None:
        if find_spec("ray") is None:
            raise EvalError("`backend='ray'` needs Ray. Install this package's `[ray]` extra.")
        import ray

        plans = blueprint(suite)
        if self._users or not ray.is_initialized():
            if not ray.is_initialized():
                _connect()
            self._users.add(self)
        super().__init__(plans, settings, RayLink)

    def close(self) -> None:
        import ray

        super().close()
        if self._users == {self}:
            ray.shutdown()
        self._users.discard(self)


def _connect() -> None:
    import ray
    from ray._private import node, ray_constants

    if os.environ.get("RAY_ADDRESS"):
        ray.init()
        return
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_RAY | {"PYTHONPATH": os.pathsep.join(sys.path)}))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Its API server asks cloud metadata addresses who it is, even with usage reports and the dashboard off.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))
        ray.init("local", include_dashboard=False, logging_level="WARNING")


class _Actor:
    def __init__(self, blueprint: bytes) -> None:
        self._worker = Worker(blueprint)
        self._pulse: tuple[int, int] | None = None

    def run(self, payload: bytes, job: Job) -> Outcome | Failure:
        return self._worker.run(payload, job, lambda *progress: setattr(self, "_pulse", progress))

    def pulse(self) -> tuple[int, int] | None:
        pulse, self._pulse = self._pulse, None
        return pulse

    def close(self) -> None:
        self._worker.close()


class RayLink:
    """Implements `Link`."""

    def __init__(self, blueprint: bytes) -> None:
        import ray

        self._ray = ray
        # No CPU is reserved: beside a training job that holds them all, the actor would wait forever.
        actor = ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy="SPREAD")(_Actor)
        self._actor = actor.remote(blueprint)
        self._running: Any = None
        self._asked: Any = None

    def submit(self, payload: bytes, job: Job) -> None:
        self._running, self._asked = self._actor.run.remote(payload, job), None

    def wait(self, timeout: float) -> Outcome | Failure | None:
        outcome: Outcome | Failure | None = self._get(self._running, timeout, None)
        self._running = self._running if outcome is None else None
        return outcome

    def pulse(self) -> tuple[int, int] | None:
        if self._running is None:
            return None
        # Never waited for: a stuck env may hold the actor's interpreter.
        self._asked = self._asked or self._actor.pulse.remote()
        pulse = self._get(self._asked, 0.01, ())
        self._asked = self._asked if pulse == () else None
        return pulse or None

    def stop(self, gently: bool) -> None:
        with suppress(Exception):  # The user may have shut Ray down already.
            if gently and self._running is None and self._ray.is_initialized():
                self._get(self._actor.close.remote(), CLOSE_PATIENCE_S, None)
        if self._ray.is_initialized():
            self._ray.kill(self._actor)

    def _get(self, reference: Any, timeout: float, unready: Any) -> Any:
        try:
            return self._ray.get(reference, timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            return unready
        except self._ray.exceptions.RayActorError as error:
            raise WorkerDied(" ".join(str(error).split())) from None
