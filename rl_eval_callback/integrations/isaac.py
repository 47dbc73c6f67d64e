"""Isaac Lab and mjlab. Their envs are played as any batched env with Gymnasium's step."""

from rl_eval_callback.libraries import Integration


class IsaacLab(Integration):
    packages = ("isaaclab", "isaaclab_tasks", "omni")
    one_env_per_process = True

    def actor_group(self, keys: list[str]) -> str | None:
        """The other groups are privileged."""
        return next((name for name in ("policy", "actor") if name in keys), None)
