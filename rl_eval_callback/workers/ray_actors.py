"""The same workers as Ray actors."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any
from unittest import mock

from rl_eval_callback.errors import EvalError
from rl_eval_callback.rollout.outcome import Failure, Outcome
from rl_eval_callback.rollout.plan import Job
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.env_host import EnvHost
from rl_eval_callback.workers.in_process import WithEnvWorkers
from rl_eval_callback.workers.pool import Pool
from rl_eval_callback.workers.process import CLOSE_PATIENCE_S, IS_WORKER, WorkerDied
from rl_eval_callback.workers.protocol import Runner
from rl_eval_callback.workers.worker import Worker

_PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The second keeps Ray on the loopback interface on every platform."""


_users: set[object] = set()
"""The runners on a Ray that we started. The last of them stops it."""


def on_ray(suite: Suite, settings: Settings, plans: Callable[[], bytes], copies_policy: bool) -> Runner:
    """Uses the Ray that is connected or that RAY_ADDRESS names. Otherwise it starts one."""
    if find_spec("ray") is None:
        raise EvalError("`backend='ray'` needs Ray. Install this package's `[ray]` extra.")
    import ray

    plans()  # What cannot be sent is refused before Ray starts.
    is_ours = bool(_users) or not ray.is_initialized()
    if not ray.is_initialized():
        _connect()
    runner = RayPool(plans, settings, RayLink) if copies_policy else RayEnvWorkers(suite, settings, plans, RayChannel)
    _users.update([runner] * is_ours)
    return runner


def _leave(runner: object) -> None:
    if _users == {runner}:
        sys.modules["ray"].shutdown()
    _users.discard(runner)


class RayPool(Pool):
    def close(self) -> None:
        super().close()
        _leave(self)


class RayEnvWorkers(WithEnvWorkers):
    def close(self) -> None:
        super().close()
        _leave(self)


def _connect() -> None:
    import ray
    from ray._private import node, ray_constants

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray's own handler would exit at once.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
            return
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_RAY | {"PYTHONPATH": os.pathsep.join(sys.path)}))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Its API server asks cloud metadata addresses who it is, even with usage reports and the dashboard off.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))
        ray.init("local", include_dashboard=False, logging_level="WARNING")


class _Actor:
    """Ray gives a call to either of its threads, and a GL context works only on the thread that made it."""

    def __init__(self) -> None:
        os.environ[IS_WORKER] = "1"
        self._worker, self._thread = Worker(), ThreadPoolExecutor(1)
        self._pulse: tuple[int, int] | None = None

    def run(self, plans: bytes | None, payload: bytes, job: Job) -> Outcome | Failure:
        return self._thread.submit(self._worker.run, plans, payload, job, self._on_progress).result()

    def pulse(self) -> tuple[int, int] | None:
        pulse, self._pulse = self._pulse, None
        return pulse

    def close(self) -> None:
        self._thread.submit(self._worker.close).result()

    def _on_progress(self, finished: int, step: int) -> None:
        self._pulse = finished, step


class _EnvActor(EnvHost):
    def __init__(self) -> None:
        os.environ[IS_WORKER] = "1"
        super().__init__(lambda: None)


class _OnRay:
    def __init__(self, cls: type, threads: int) -> None:
        import ray

        self._ray = ray
        # No CPU is reserved: beside a training job that holds them all, the actor would wait forever.
        self._actor = ray.remote(num_cpus=0, max_concurrency=threads, scheduling_strategy="SPREAD")(cls).remote()

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)

    def _get(self, reference: Any, timeout: float, unready: Any) -> Any:
        try:
            return self._ray.get(reference, timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            return unready
        except self._ray.exceptions.RayActorError as error:
            raise WorkerDied(" ".join(str(error).split())) from None


class RayChannel(_OnRay):
    """Implements `Channel`."""

    def __init__(self) -> None:
        super().__init__(_EnvActor, threads=1)
        self._asked: deque[Any] = deque()

    def send(self, message: bytes) -> None:
        self._asked.append(self._actor.answer.remote(message))

    def receive(self, timeout: float) -> bytes | None:
        message: bytes | None = self._get(self._asked[0], timeout, None)
        if message is not None:
            self._asked.popleft()
        return message


class RayLink(_OnRay):
    """Implements `Link`."""

    def __init__(self) -> None:
        super().__init__(_Actor, threads=2)
        self._running: Any = None
        self._asked: Any = None

    def submit(self, plans: bytes | None, payload: bytes, job: Job) -> None:
        self._running, self._asked = self._actor.run.remote(plans, payload, job), None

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
        self.kill()
