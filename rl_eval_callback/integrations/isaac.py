"""Isaac Lab, and mjlab, which follows its design. Their envs are played as any batched env with Gymnasium's step."""

from contextlib import ExitStack
from typing import Any

import torch

from rl_eval_callback.errors import Checks
from rl_eval_callback.support.foreign import Env, patched
from rl_eval_callback.support.libraries import Integration


class _IsaacDesign(Integration):
    has_endless_mode = True
    simulates_rows_apart = True

    def actor_group(self, keys: list[str]) -> str | None:
        """The observation group that the policy gets. The other groups are privileged."""
        return next((name for name in ("policy", "actor") if name in keys), None)

    def prepare(self, core: Env, stack: ExitStack, checks: Checks) -> None:
        _start_clocks_at_zero(core, stack)
        _hold_curriculum(core, stack, checks)


class IsaacLab(_IsaacDesign):
    packages = ("isaaclab", "isaaclab_tasks", "omni")
    one_env_per_process = True

    def row_in_view(self, core: Env) -> int:
        return int(getattr(_viewer(core), "env_index", 0))


class Mjlab(_IsaacDesign):
    packages = ("mjlab",)

    def prepare(self, core: Env, stack: ExitStack, checks: Checks) -> None:
        super().prepare(core, stack, checks)
        # Otherwise it will not step on once a row has finished. Only each row's first episode is scored.
        if not getattr(core.cfg, "auto_reset", True):
            stack.enter_context(patched(core.cfg, "auto_reset", True))

    def row_in_view(self, core: Env) -> int:
        return int(getattr(_viewer(core), "env_idx", 0))


def _viewer(core: Env) -> object:
    return getattr(core.cfg, "viewer", None)


def _start_clocks_at_zero(core: Env, stack: ExitStack) -> None:
    """Start each episode at time zero. Many tasks pick a random time, to spread out training's resets."""
    reset_rows = getattr(core, "_reset_idx", None)
    if reset_rows is None:
        return

    def reset_to_zero(env_ids: Any = None, *arguments: Any, **keywords: Any) -> None:
        reset_rows(env_ids, *arguments, **keywords)
        core.episode_length_buf[slice(None) if env_ids is None else env_ids] = 0

    stack.enter_context(patched(core, "_reset_idx", reset_to_zero))


def _hold_curriculum(core: Env, stack: ExitStack, checks: Checks) -> None:
    """Freeze the curriculum. Each reset would move it, so a score would depend on the evaluations before it."""
    manager: Any = getattr(core, "curriculum_manager", None)
    if not getattr(manager, "active_terms", None):
        return
    if core.common_step_counter == 0:  # Its first stage may differ from the config.
        manager.compute(env_ids=torch.arange(core.num_envs, device=core.device))
    stack.enter_context(patched(manager, "compute", lambda env_ids=None: None))
    checks.note(
        f"The evaluation env's curriculum ({', '.join(manager.active_terms)}) is held where it starts, so that scores "
        "can be compared. To score another stage, remove the curriculum from that env's config and set the stage there."
    )
