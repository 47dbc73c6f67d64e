"""cloudpickle, also for functions whose annotations name what only a type checker imports."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle

from rl_eval_callback.errors import EvalError, quote


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        try:
            return super().reducer_override(value)
        except NameError:
            if not isinstance(value, FunctionType) or not hasattr(value, "__annotate__"):
                raise
            return self._with_annotations_as_text(value)

    def _with_annotations_as_text(self, function: Any) -> Any:
        """Pickle a function with text for its annotations. From Python 3.14, reading them would evaluate them."""
        annotate = function.__annotate__
        if sys.version_info >= (3, 14):
            from annotationlib import Format, get_annotations

            function.__annotations__ = get_annotations(function, format=Format.STRING)
        try:
            return super().reducer_override(function)
        finally:
            function.__annotate__ = annotate


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def loads(data: bytes, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    try:
        return unpickler(io.BytesIO(data)).load()
    except ModuleNotFoundError as error:
        raise EvalError(
            f"A worker cannot import the module {error.name!r} by its name. Put its folder on `sys.path`, or call "
            f"`cloudpickle.register_pickle_by_value` on it, or evaluate in-process. ({quote(error)})"
        ) from error
