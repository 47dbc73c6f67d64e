"""Score and film one checkpoint after another, and save their episodes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from rl_eval_callback.cli.loading import Loaded, Loader
from rl_eval_callback.cli.ranking import lacking
from rl_eval_callback.cli.runs import Scored
from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.envs.layers import close_env
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import survey
from rl_eval_callback.reporting.loggers import film_name
from rl_eval_callback.reporting.minari_dataset import save_dataset
from rl_eval_callback.reporting.task_names import task_of
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.settings import Settings


class Scorer:
    """Plays checkpoints. It keeps envs and workers for as long as the checkpoints agree on the task."""

    def __init__(self, loader: Loader, metric: str | None, film_seed: int | None) -> None:
        self._loader, self._metric, self._film_seed = loader, metric, film_seed
        self._stack = ExitStack()
        self._task = ""
        self._dispatchers: dict[str, Dispatcher] = {}

    def score(self, path: Path, film_dir: Path) -> Scored:
        with self._loaded(path) as loaded:
            result = self._evaluate(loaded, loaded.config.settings)
            if self._metric is not None and self._metric not in result.metrics:
                raise EvalError(lacking(self._metric, result.metrics))
            if self._film_seed is not None:
                self._film(loaded, self._film_seed, film_dir, path.stem)
        return Scored(path, loaded.step, loaded.global_step, self._task, loaded.monitored, result)

    def score_held_out(self, path: Path) -> EvalResult:
        with self._loaded(path) as loaded:
            return self._evaluate(loaded, loaded.config.settings.held_out())

    def save_episodes(self, path: Path, group: Path, folder: Path) -> None:
        """Play its episodes again, into a Minari dataset for each task. `group` is the given path that holds it."""
        run = group.resolve().name, *path.parent.relative_to(group).parts
        with self._loaded(path) as loaded:
            settings = replace(loaded.config.settings, trajectories=True)
            result = self._evaluate(loaded, settings)
            self.close()  # Saving builds an env to read its spaces, and some allow only one at a time.
            suite = Suite.of(loaded.config.env, settings)
            played = list(zip(result.episodes, result.trajectories, strict=True))
            for task, positions in suite.positions():
                name, description = "-".join(filter(None, (*run, task))), f"Played by {path}, of step {loaded.step}."
                own = played[positions.start : positions.stop]
                tqdm.write(f"Saved {save_dataset(folder, name, suite.sources[task], own, description)}")

    def close(self) -> None:
        self._dispatchers.clear()
        self._stack.close()

    @contextmanager
    def _loaded(self, path: Path) -> Iterator[Loaded]:
        loaded = self._loader.load(path)
        if (task := task_of(loaded.config.env, loaded.config.settings)) != self._task:
            self.close()
            self._task = task
        try:
            yield loaded
        finally:
            for _, env in survey.held_envs(loaded.module):
                close_env(env)

    def _film(self, loaded: Loaded, seed: int, folder: Path, stem: str) -> None:
        settings = replace(loaded.config.settings, num_videos=1)
        if not _positions(settings, seed):
            tasks = {name: task | {"num_episodes": 1} for name, task in settings.tasks.items()}
            settings = replace(settings, seed=seed, num_episodes=1, tasks=tasks)
        result = self._evaluate(loaded, settings, _positions(settings, seed))
        for position, video in result.videos.items():
            folder.mkdir(parents=True, exist_ok=True)
            target = folder / f"{stem}-{film_name(result.episodes[position])}"
            target.write_bytes(video)
            tqdm.write(f"Filmed {target}")

    def _evaluate(self, loaded: Loaded, settings: Settings, film: Sequence[int] = ()) -> EvalResult:
        key = repr(settings)
        if key not in self._dispatchers:
            self._dispatchers[key] = self._stack.enter_context(closing(Dispatcher(loaded.config.env, settings)))
        return self._dispatchers[key].run(loaded.agent, film=film, opening=loaded.opening)


def _positions(settings: Settings, seed: int) -> list[int]:
    """The positions of the episodes that start from this seed: at most one in each task."""
    counts = [settings.of_task(name).num_episodes for name in settings.tasks] or [settings.num_episodes]
    index = seed - settings.seed
    return [sum(counts[:task]) + index for task, count in enumerate(counts) if 0 <= index < count]
