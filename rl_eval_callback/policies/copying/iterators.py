"""Iterators in a private copy. One that pickle can describe is built again at the same position.

The others cannot be advanced there: generators and, from Python 3.14, the iterators of `itertools`.
"""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

from rl_eval_callback.policies.copying.stand_ins import Immovable, Rewindable


def copy_iterator(iterator: Any, copy_parts: Callable[[Any], Any]) -> Any:
    if isinstance(iterator, Rewindable):
        return copy.copy(iterator)
    try:
        build, arguments, *state = iterator.__reduce__()
    except Exception:
        return Immovable(iterator)
    if hasattr(iterator, "__dict__"):
        return Immovable(iterator)
    arguments, state = copy_parts((arguments, state))

    def values() -> Any:
        """Yield the rest of the items. The iterator is built at the first one, when its parts have been filled."""
        own = build(*arguments)
        if state and not hasattr(own, "__setstate__"):  # That of a long container of ours.
            own = islice(own, state[0], None)
        elif state and state[0] is not None:
            own.__setstate__(state[0])
        yield from own

    return Rewindable(values())
