"""Who plays: this process, local workers or Ray actors."""

from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings
from rl_eval_callback.workers.in_process import InProcess
from rl_eval_callback.workers.protocol import Runner


def open_runner(suite: Suite, settings: Settings) -> Runner:
    if not settings.workers:
        return InProcess(suite)
    if settings.backend == "ray":
        from rl_eval_callback.workers.ray_actors import RayPool

        return RayPool(suite, settings)
    from rl_eval_callback.workers.local import LocalLink
    from rl_eval_callback.workers.pool import Pool
    from rl_eval_callback.workers.worker import blueprint

    return Pool(blueprint(suite), settings, LocalLink)
