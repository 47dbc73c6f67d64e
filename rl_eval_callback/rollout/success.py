"""Where `info` says that an episode has succeeded, and `stop_on_success`, which ends it there."""

from collections.abc import Sequence

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.envs.info import Column
from rl_eval_callback.errors import EvalError
from rl_eval_callback.settings import Settings

_USUAL_KEYS = ("success", "is_success")


def success_keys(settings: Settings) -> tuple[str, ...]:
    return _USUAL_KEYS if settings.success_key is None else (settings.success_key,)


def success_column(envs: EnvBatch, step: Step, keys: Sequence[str]) -> Column | None:
    """Each row's success as 0 or 1, from the first of the keys that the row reports."""
    column = None
    for key in keys:
        try:
            other = envs.column(step, key, step.playing)
        except EvalError as error:
            raise EvalError(
                f"{error} Say where success is in `success`: a dotted key, or a function of the episode such as "
                f"`success=lambda episode: episode['info'][{key!r}][-1].all()`."
            ) from None
        if column is not None and other is not None:
            other = Column(np.where(column.reported, column.values, other.values), column.reported | other.reported)
        column = other or column
    return column and Column(column.values > 0, column.reported)


def end_successes(envs: EnvBatch, keys: Sequence[str], step: Step) -> None:
    """After a step, end the episodes that have just succeeded.

    One that has ended anyway keeps that ending in the step, since it says whether the env may have reset the row.
    """
    if (column := success_column(envs, step, keys)) is not None:
        for row in (column.values & column.reported).nonzero()[0].tolist():  # type: ignore[operator]
            if row in step.playing:
                step.ended.setdefault(row, "succeeded")
