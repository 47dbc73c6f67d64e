"""Evaluate without a Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Never, Self

from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.observers import OnStep
from rl_eval_callback.settings import PARSERS, EpisodeFunction, ResetOptions, Settings
from rl_eval_callback.settings.declaring import documents
from rl_eval_callback.settings.table import TABLE
from rl_eval_callback.support.foreign import Policy

InfoKeys = Sequence[str] | Mapping[str, str]


@documents(TABLE)
class Evaluator:
    """Evaluates policies on the same episodes, keeping its envs and workers between evaluations."""

    def __init__(
        self,
        env: object = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        num_episodes: int | None = None,
        num_envs: int | None = None,
        seed: int = Settings.seed,
        max_episode_steps: int | None = None,
        deterministic: bool = True,
        epsilon: float = 0.0,
        batched: bool = True,
        clip_actions: bool | None = None,
        n_obs_steps: int | None = None,
        n_action_steps: int | None = None,
        tasks: Mapping[str, Any] | Sequence[str] | None = None,
        reset_options: ResetOptions | None = None,
        keep_envs: bool = True,
        episode_metrics: Mapping[str, EpisodeFunction | str] | None = None,
        success: EpisodeFunction | str | None = None,
        stop_on_success: bool = False,
        skip_checks: Sequence[str] | None = None,
        info_keys: InfoKeys | None = None,
        num_workers: int | Literal["auto"] = 0,
        policy_in_workers: bool | None = None,
        backend: Literal["local", "ray"] = "local",
        worker_timeout: int = Settings.worker_timeout,
        num_videos: int = 0,
        trajectories: bool = False,
        **unknown: Never,
    ) -> None:
        self.settings = Settings.parse(_settings_among(locals()))
        self._dispatcher = Dispatcher(env, self.settings)

    def evaluate(self, policy: Policy, normalizer: object = None, on_step: OnStep | None = None) -> EvalResult:
        """Play every episode. `on_step` gets the `info` of each scored `env.step`, once. Raises `EvalError`."""
        return self._dispatcher.run(lambda: Agent.of(policy, normalizer), on_step)

    def close(self) -> None:
        """Release the envs and workers. A later evaluation starts new ones."""
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def evaluate(
    policy: Policy,
    env: object = None,
    *,
    normalizer: object = None,
    on_step: OnStep | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    num_episodes: int | None = None,
    num_envs: int | None = None,
    seed: int = Settings.seed,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    epsilon: float = 0.0,
    batched: bool = True,
    clip_actions: bool | None = None,
    n_obs_steps: int | None = None,
    n_action_steps: int | None = None,
    tasks: Mapping[str, Any] | Sequence[str] | None = None,
    reset_options: ResetOptions | None = None,
    keep_envs: bool = True,
    episode_metrics: Mapping[str, EpisodeFunction | str] | None = None,
    success: EpisodeFunction | str | None = None,
    stop_on_success: bool = False,
    skip_checks: Sequence[str] | None = None,
    info_keys: InfoKeys | None = None,
    num_workers: int | Literal["auto"] = 0,
    policy_in_workers: bool | None = None,
    backend: Literal["local", "ray"] = "local",
    worker_timeout: int = Settings.worker_timeout,
    num_videos: int = 0,
    trajectories: bool = False,
    **unknown: Never,
) -> EvalResult:
    """Evaluate once, and leave no env or worker behind. The settings are those of `Evaluator`."""
    with Evaluator(env, **_settings_among(locals())) as evaluator:
        return evaluator.evaluate(policy, normalizer, on_step)


def _settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in PARSERS} | dict(arguments["unknown"])
