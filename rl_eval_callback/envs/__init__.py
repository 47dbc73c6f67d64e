"""Env families, each an adapter behind `Rows`."""

from collections.abc import Callable
from typing import Any

from rl_eval_callback.envs.gymnasium_batch import GymnasiumBatch
from rl_eval_callback.envs.gymnasium_rows import open_single, open_sub_envs
from rl_eval_callback.envs.lockstep import LockstepRows
from rl_eval_callback.envs.protocol import Rows
from rl_eval_callback.envs.source import EnvSource

# Each gives None for an env that is not its own. What none of them takes is played as a Gymnasium batch.
FAMILIES: tuple[Callable[[Any, EnvSource], Rows | None], ...] = (
    open_single,
    open_sub_envs,
)


def open_rows(source: EnvSource) -> Rows:
    env = source.build(source.settings.seed)
    try:
        for family in FAMILIES:
            if (rows := family(env, source)) is not None:
                return rows
        return LockstepRows(env, GymnasiumBatch, source)
    except BaseException:
        if source.owned and hasattr(env, "close"):
            env.close()
        raise
