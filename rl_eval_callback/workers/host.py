"""What runs inside a worker, and answers its owner's requests."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from rl_eval_callback.errors import EvalError, Failure, StartOver
from rl_eval_callback.workers.blueprint import Sources, sources_in
from rl_eval_callback.workers.channel import Heartbeat

_IS_WORKER = "RL_EVAL_CALLBACK_WORKER"


class Host(ABC):
    """A request names one of its methods."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        os.environ[_IS_WORKER] = "1"
        self._send = send
        self._settings = ExitStack()

    def answer(self, request: bytes) -> None:
        try:
            method, arguments, folders = pickle.loads(request)
            sys.path += [folder for folder in folders if folder not in sys.path]
            answer = getattr(self, method)(*arguments)
        except StartOver:
            answer = StartOver()
        except Exception as error:
            answer = Failure.of(error)
        try:
            message = pickle.dumps(answer)
        except Exception:  # An info may hold a simulator's own objects.
            message = pickle.dumps(_picklable(answer))
        self._send(message)

    def heartbeat(self, finished: int, step: int) -> None:
        self._send(pickle.dumps(Heartbeat(finished, step)))

    def ping(self) -> None:  # noqa: B027 (its answer says that the worker has started)
        pass

    def load(self, blueprint: bytes) -> None:
        """From now on, build envs from this."""
        self.close()
        self._settings.close()  # One that is no longer made must not stay.
        self.use(sources_in(blueprint, self._settings))

    @abstractmethod
    def use(self, sources: Sources) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Close the envs."""


def refuse_workers_of_workers() -> None:
    if os.environ.get(_IS_WORKER):
        raise EvalError(
            "A worker imported a module of yours that evaluates with workers as it is imported. Put that code under "
            '`if __name__ == "__main__":`.'
        )


def _picklable(value: Any) -> Any:
    """With None in place of what is not."""
    if isinstance(value, Mapping):
        return {key: _picklable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(_picklable, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    try:
        pickle.dumps(value)
    except Exception:
        return None
    return value
