"""Env families, each an adapter behind `Rows`."""

from collections.abc import Callable
from typing import Any

from rl_eval_callback.envs.ale_batch import AleBatch
from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.envpool_batch import EnvPoolBatch
from rl_eval_callback.envs.gymnasium_batch import GymnasiumBatch
from rl_eval_callback.envs.gymnasium_rows import open_single, open_sub_envs
from rl_eval_callback.envs.lockstep import LockstepRows
from rl_eval_callback.envs.maniskill_batch import ManiSkillBatch
from rl_eval_callback.envs.protocol import Rows
from rl_eval_callback.envs.rsl_rl_batch import RslRlBatch
from rl_eval_callback.envs.sb3_batch import SB3Batch
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.torchrl_batch import TorchRLBatch

# Each gives None for an env that is not its own. What none of them takes is played in lockstep.
FAMILIES: tuple[Callable[[Any, EnvSource], Rows | None], ...] = (
    open_single,
    open_sub_envs,
)
# The first that recognises the env adapts it. The last takes everything.
BATCHES: tuple[type[Batch], ...] = (
    TorchRLBatch,
    SB3Batch,
    RslRlBatch,
    EnvPoolBatch,
    AleBatch,
    ManiSkillBatch,
    GymnasiumBatch,
)


def open_rows(source: EnvSource) -> Rows:
    env = source.build(source.settings.seed)
    try:
        for family in FAMILIES:
            if (rows := family(env, source)) is not None:
                return rows
        return LockstepRows(env, next(batch for batch in BATCHES if batch.recognises(env)), source)
    except BaseException:
        source.release(env)
        raise
