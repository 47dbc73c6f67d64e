"""Who plays: this process, local workers or Ray actors."""

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.workers.in_process import InProcess
from rl_eval_callback.workers.protocol import Runner


def open_runner(source: EnvSource) -> Runner:
    if not source.settings.workers:
        return InProcess(source)
    if source.settings.backend == "ray":
        from rl_eval_callback.workers.ray_actors import RayPool

        return RayPool(source)
    from rl_eval_callback.workers.local import LocalLink
    from rl_eval_callback.workers.pool import Pool
    from rl_eval_callback.workers.worker import blueprint

    return Pool(blueprint(source), source.settings, LocalLink)
