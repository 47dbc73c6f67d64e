"""What runs inside a worker, and answers its owner's requests."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rl_eval_callback.errors import EvalError, Failure, StartOver
from rl_eval_callback.workers.channel import Heartbeat

_IS_WORKER = "RL_EVAL_CALLBACK_WORKER"


class Server:
    """Answers requests, each of which names one of its methods."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        """`send` carries a heartbeat to the owner, while a request is being answered."""
        os.environ[_IS_WORKER] = "1"
        self._send = send

    def answer(self, request: bytes) -> bytes:
        try:
            method, arguments, folders = pickle.loads(request)
            sys.path += [folder for folder in folders if folder not in sys.path]
            answer = getattr(self, method)(*arguments)
        except StartOver as lesson:
            answer = StartOver(str(lesson))
        except Exception as error:
            answer = Failure.of(error)
        try:
            return pickle.dumps(answer)
        except Exception:  # An info may hold a simulator's own objects.
            return pickle.dumps(_picklable(answer))

    def heartbeat(self, finished: int = 0, step: int = 0) -> None:
        self._send(pickle.dumps(Heartbeat(finished, step)))

    def ping(self) -> None:
        """Do nothing. The answer says that the worker has started."""


def refuse_workers_of_workers() -> None:
    if os.environ.get(_IS_WORKER):
        raise EvalError(
            "A worker imported a module of yours that evaluates with workers as it is imported. Put that code under "
            '`if __name__ == "__main__":`.'
        )


def _picklable(value: Any) -> Any:
    """The value with None in place of each part that cannot be pickled."""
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
