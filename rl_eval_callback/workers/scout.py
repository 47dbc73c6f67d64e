"""Find out which globals are the env's own, such as a simulator's note that it has started.

A worker must keep those as it has them, and take the others from the trainer. A first build shows which is which. But
it runs without the trainer's settings, and may cache what it makes of that. So it is done in a process of its own.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from importlib import import_module

from rl_eval_callback.envs.layers import is_single_use
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.entries import Entries, Path, differing
from rl_eval_callback.workers.blueprint import Blueprint
from rl_eval_callback.workers.channel import Heartbeat, Worker, WorkerDied
from rl_eval_callback.workers.globals import value_at
from rl_eval_callback.workers.local import LocalChannel
from rl_eval_callback.workers.serving import Server

_STEPS = 4
_PATIENCE_S = 3600
"""The scout's time limit. It is long, since its worker passes its heartbeats on, and that one's limit counts."""


def own_entries(blueprint: bytes, heartbeat: Callable[[], object]) -> set[Path]:
    """Ask a new scout process. If it fails, the answer is empty, and the worker's own build shows the error."""

    def pass_on_progress() -> None:
        if scout.progress.finished:
            scout.progress = Heartbeat()
            heartbeat()

    scout: Worker = Worker(LocalChannel(f"{__name__}:Scout", uses_torch=False), _PATIENCE_S, pass_on_progress)
    try:
        scout.ask("ping", may_import=True)()
        return set(scout.ask("own_entries", blueprint, may_import=True)())
    except (EvalError, WorkerDied):
        return set()
    finally:
        scout.kill()


class Scout(Server):
    def own_entries(self, pickled: bytes) -> set[Path]:
        """The entries that change as each task's env is built, reset and stepped."""
        blueprint, stack, own = Blueprint.opened(pickled), ExitStack(), set[Path]()
        settings = blueprint.globals
        settings.apply_to_process(stack)
        homes = [home for table in settings.settings.values() for home in table]
        for module in settings.settings:
            with suppress(Exception):  # It may need a simulator's app to be running.
                import_module(module)

        def read() -> Entries:
            found = (settings.reader.entries(value_at(home), (home,)) for home in homes if home[0] in sys.modules)
            return {path: digest for entries in found for path, digest in entries.items()}

        def try_all() -> bool:
            for source in blueprint.sources.values():
                if not _try(source, read, own):
                    return False
                self.heartbeat(finished=1)
            return True

        if try_all():
            # An env may need a setting to start its simulator at all. A flag may say that it has, so flags stay out.
            flags = {path for path, digest in read().items() if digest in ("True", "False")}
            with suppress(EvalError):  # The worker says so itself.
                if settings.apply_to_modules(stack, lambda: own | flags):
                    try_all()
        return own


def _try(source: EnvSource, read: Callable[[], Entries], own: set[Path]) -> bool:
    """Add the entries that a new env changes to `own`. Gives whether this process can build another."""
    before, env = read(), None
    with suppress(Exception):  # It need not work without the settings, nor bear random actions.
        env = source.build(source.settings.seed)
        env.reset(seed=source.settings.seed, **source.reset_arguments(source.settings.seed))
        for _ in range(_STEPS):
            env.step(deepcopy(env.action_space).sample())
    if source.settings.num_videos:
        with suppress(Exception):
            env.render()  # type: ignore[union-attr]
    # A module that only the build has imported has no earlier state.
    own.update(path for path in differing(before, read()) if path[:1] in before)
    if env is not None and is_single_use(env):
        return False
    with suppress(Exception):
        source.close(env)
    return True
