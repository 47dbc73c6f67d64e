"""The same workers as Ray actors."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any
from unittest import mock
from uuid import uuid4

from rl_eval_callback.errors import EvalError
from rl_eval_callback.workers.channel import WorkerDied

_PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The environment of a Ray that we start. The second variable keeps it on the loopback interface everywhere."""


_users: set[object] = set()
"""One token for each user of a Ray that we started. The last of them stops it."""


@contextmanager
def connected() -> Iterator[None]:
    """Use the Ray that is connected or that RAY_ADDRESS names, or else start a private one."""
    if find_spec("ray") is None:
        raise EvalError("`backend='ray'` needs Ray. Install this package's `[ray]` extra.")
    import ray

    user, is_ours = object(), bool(_users) or not ray.is_initialized()
    if not ray.is_initialized():
        _connect()
    if is_ours:
        _users.add(user)
    try:
        yield
    finally:
        if _users == {user}:
            ray.shutdown()
        _users.discard(user)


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
    """A `Host` as a Ray actor.

    It answers on its process's main thread, the only one that may set a signal handler, as Isaac Lab's app does. That
    thread cannot also stream heartbeats, so they go through Ray's key-value store.
    """

    def __init__(self, host: str, key: bytes) -> None:
        from ray.experimental.internal_kv import _internal_kv_put

        self._host = resolve_name(host)(lambda heartbeat: _internal_kv_put(key, heartbeat, overwrite=True))

    def answer(self, request: bytes) -> bytes:
        return bytes(self._host.answer(request))


class RayChannel:
    """Implements `Channel`."""

    def __init__(self, host: str) -> None:
        self._key = f"rl_eval_callback/{uuid4()}".encode()
        # No CPU is reserved: beside a training job that holds them all, the actor would wait forever.
        self._actor = _running_ray().remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor).remote(host, self._key)
        self._answers: deque[Any] = deque()

    def send(self, message: bytes) -> None:
        _running_ray()
        self._answers.append(self._actor.answer.remote(message))

    def receive(self, timeout: float) -> bytes | None:
        ray = _running_ray()
        try:
            if ray.wait([self._answers[0]], timeout=timeout)[0]:
                return bytes(ray.get(self._answers.popleft()))
        except ray.exceptions.RayActorError as error:
            raise WorkerDied(" ".join(str(error).split())) from None
        return self._take_heartbeat()

    def kill(self) -> None:
        with suppress(EvalError):
            _running_ray().kill(self._actor)
            self._take_heartbeat()

    def _take_heartbeat(self) -> bytes | None:
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get

        heartbeat: bytes | None = _internal_kv_get(self._key)
        if heartbeat is not None:
            _internal_kv_del(self._key)
        return heartbeat


def _running_ray() -> Any:
    """The `ray` module, if it still runs. A call after its shutdown would start another, with Ray's own defaults."""
    ray = sys.modules["ray"]
    if not ray.is_initialized():
        raise EvalError("Ray was shut down while our workers were on it. Close the evaluator before `ray.shutdown()`.")
    return ray
