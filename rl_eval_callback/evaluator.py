"""Evaluate without a Trainer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.util import Finalize
from typing import Any, Literal, Never, Self

from rl_eval_callback.envs.protocol import OnStep
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError
from rl_eval_callback.evaluation import Alone, Evaluation, Group
from rl_eval_callback.player import OnProgress
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.reporting.terminal import progress_bar
from rl_eval_callback.results import EvalResult
from rl_eval_callback.runners import open_runner
from rl_eval_callback.runners.protocol import Runner
from rl_eval_callback.settings import PARSERS, Settings, usable_cores
from rl_eval_callback.video import require_encoder

SLOW_S = 10

InfoKeys = Sequence[str] | Mapping[str, str]


class Evaluator:
    """Evaluates policies on the same episodes, keeping its envs and workers between evaluations.

    Args:
        env: A Gymnasium id or spec, a factory or its import path, or a built env. A factory is given `num_envs`,
            `seed` and `render_mode` where it has such parameters. A built env is left open.
        env_kwargs: Passed to `gymnasium.make` or the factory.
        num_episodes: Exactly this many are scored.
        num_envs: Rows of a batch. A vector env that is not told `num_envs` brings its own.
        seed: Episode `i` starts from `seed + i`.
        max_episode_steps: Our own cap on an episode. It never lifts the env's limit.
        deterministic: False samples actions, from seeded generators.
        info_keys: More `info` values to average: a list, or a mapping to "last", "sum", "mean" or "max".
        num_workers: Processes that play episodes; "auto" is the usable cores.
        backend: "ray" puts the workers on a Ray cluster.
        worker_timeout: Seconds that a worker may go without a step before it is stopped.
        num_videos: Episodes to film: the worst, the best, the median.
    """

    def __init__(
        self,
        env: Any,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        num_episodes: int = Settings.num_episodes,
        num_envs: int | None = None,
        seed: int = Settings.seed,
        max_episode_steps: int | None = None,
        deterministic: bool = True,
        info_keys: InfoKeys | None = None,
        num_workers: int | Literal["auto"] = 0,
        backend: Literal["local", "ray"] = "local",
        worker_timeout: int = Settings.worker_timeout,
        num_videos: int = 0,
        **unknown: Never,
    ) -> None:
        self.settings = Settings.parse(_settings_among(locals()))
        if self.settings.num_videos:
            require_encoder()
        self._source = EnvSource.of(env, self.settings)
        self._told: set[str] = set()
        self._runner: Runner | None = None
        self._opened()

    def evaluate(self, policy: Any, normalizer: Any = None, on_step: OnStep | None = None) -> EvalResult:
        """Play every episode. `on_step` is called with the `info` of each `env.step`. Raises `EvalError`."""
        return self.run(lambda: Subject.of(policy, normalizer), on_step)

    def close(self) -> None:
        """Release the envs and workers. A later evaluation starts new ones."""
        if self._runner is not None:
            self._runner = None
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods below serve the callback and the command. They are not public.

    def run(
        self, subject: Callable[[], Subject], on_step: OnStep | None = None, film: Sequence[int] = ()
    ) -> EvalResult:
        with progress_bar(self.settings.num_episodes) as on_progress:
            try:
                evaluation = self.start(subject, Alone(), on_step, film)
                while (result := self.advance(evaluation, on_progress)) is None:
                    pass
            except BaseException as error:
                if not isinstance(error, EvalError):  # Ctrl-C: the workers would play on.
                    self.close()
                raise
        return result

    def start(
        self, subject: Callable[[], Subject], group: Group, on_step: OnStep | None = None, film: Sequence[int] = ()
    ) -> Evaluation:
        return Evaluation(self._opened(), self.settings, subject, group, on_step, film)

    def advance(self, evaluation: Evaluation, on_progress: OnProgress | None) -> EvalResult | None:
        result = evaluation.advance(on_progress)
        if result is not None and self._would_gain_from_workers(evaluation, result):
            self._tell(f"Evaluation takes over {SLOW_S} s on one core. `num_workers='auto'` would use the others.")
        for note in sorted(evaluation.notes):
            self._tell(note)
        return result

    def _would_gain_from_workers(self, evaluation: Evaluation, result: EvalResult) -> bool:
        seen, settings = evaluation.recognised, self.settings
        if result.metrics["duration_s"] < SLOW_S or settings.workers or not self._source.owned or seen is None:
            return False
        divisible = settings.num_episodes > (1 if seen.replayable and settings.deterministic else seen.rows)
        return divisible and usable_cores() > evaluation.ranks

    def _opened(self) -> Runner:
        if self._runner is None:
            self._runner = open_runner(self._source)
            # Also when a spawned rank exits on an error: it would wait for its workers forever.
            self._release = Finalize(self, self._runner.close, exitpriority=100)
        return self._runner

    def _tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            warnings.warn(note, stacklevel=4)


def evaluate(
    policy: Any,
    env: Any,
    *,
    normalizer: Any = None,
    on_step: OnStep | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    num_episodes: int = Settings.num_episodes,
    num_envs: int | None = None,
    seed: int = Settings.seed,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    info_keys: InfoKeys | None = None,
    num_workers: int | Literal["auto"] = 0,
    backend: Literal["local", "ray"] = "local",
    worker_timeout: int = Settings.worker_timeout,
    num_videos: int = 0,
    **unknown: Never,
) -> EvalResult:
    """One evaluation, leaving no env or worker behind. The settings are those of `Evaluator`."""
    with Evaluator(env, **_settings_among(locals())) as evaluator:
        return evaluator.evaluate(policy, normalizer, on_step)


def _settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in PARSERS} | dict(arguments["unknown"])
