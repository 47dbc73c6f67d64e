"""Evaluate without a Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Never, Self

from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.observers import OnStep
from rl_eval_callback.settings import PARSERS, EpisodeFunction, ResetOptions, Settings
from rl_eval_callback.support.foreign import Policy

InfoKeys = Sequence[str] | Mapping[str, str]


class Evaluator:
    """Evaluates policies on the same episodes, keeping its envs and workers between evaluations.

    Args:
        env: A Gymnasium id or spec, a factory or its import path, or a built env. A factory is given `num_envs`,
            `seed` and `render_mode` where it has such parameters; a `seed` with a default is left alone.
            A built env is left open.
        env_kwargs: Passed to `gymnasium.make` or the factory.
        num_episodes: Exactly this many are scored, for each task. By default 32, or one for each of `reset_options`.
        num_envs: Rows of a batch. A vector env that is not told `num_envs` brings its own.
        seed: Episode `i` starts from `seed + i`.
        max_episode_steps: Our own cap on an episode. It never lifts the env's limit.
        deterministic: False samples actions, from seeded generators.
        batched: False calls the policy on one observation at a time, without a batch axis.
        clip_actions: Whether to clip actions to a `Box`. By default we do what training is seen to do.
        n_obs_steps: The policy is given this many observations, as `[rows, n_obs_steps, ...]`, oldest first.
        n_action_steps: The policy returns `[rows, horizon, ...]`, of which this many are played before its next call.
        tasks: A mapping from a name to an env, or to overrides of `env`, `env_kwargs`, `reset_options`,
            `num_episodes` and `max_episode_steps`.
        reset_options: The `options` of `reset`: a dict, a list with one for each episode, or a function of its index.
        keep_envs: False closes the envs after each task, so that at most `num_envs` are open.
        episode_metrics: A mapping from a name to a function of one episode's TensorDict.
        success: A dotted key of `info`, or a function of the episode.
        skip_checks: The names of checks that are wrong about your code. A refusal gives its check's name.
        info_keys: More `info` values to average: a list, or a mapping to "last", "sum", "mean" or "max".
        num_workers: Processes that play episodes; "auto" is the usable cores.
        policy_in_workers: False keeps the policy in this process, and the workers only step envs. By default it is
            False for a policy on an accelerator.
        backend: "ray" puts the workers on a Ray cluster.
        worker_timeout: Seconds that a worker may go without a step before it is stopped.
        num_videos: Episodes to film: the worst, the best, the median.
    """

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
        batched: bool = True,
        clip_actions: bool | None = None,
        n_obs_steps: int | None = None,
        n_action_steps: int | None = None,
        tasks: Mapping[str, Any] | Sequence[str] | None = None,
        reset_options: ResetOptions | None = None,
        keep_envs: bool = True,
        episode_metrics: Mapping[str, EpisodeFunction | str] | None = None,
        success: EpisodeFunction | str | None = None,
        skip_checks: Sequence[str] | None = None,
        info_keys: InfoKeys | None = None,
        num_workers: int | Literal["auto"] = 0,
        policy_in_workers: bool | None = None,
        backend: Literal["local", "ray"] = "local",
        worker_timeout: int = Settings.worker_timeout,
        num_videos: int = 0,
        **unknown: Never,
    ) -> None:
        self.settings = Settings.parse(_settings_among(locals()))
        self._dispatcher = Dispatcher(env, self.settings)

    def evaluate(self, policy: Policy, normalizer: object = None, on_step: OnStep | None = None) -> EvalResult:
        """Play every episode. `on_step` is called with the `info` of each `env.step`. Raises `EvalError`."""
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
    batched: bool = True,
    clip_actions: bool | None = None,
    n_obs_steps: int | None = None,
    n_action_steps: int | None = None,
    tasks: Mapping[str, Any] | Sequence[str] | None = None,
    reset_options: ResetOptions | None = None,
    keep_envs: bool = True,
    episode_metrics: Mapping[str, EpisodeFunction | str] | None = None,
    success: EpisodeFunction | str | None = None,
    skip_checks: Sequence[str] | None = None,
    info_keys: InfoKeys | None = None,
    num_workers: int | Literal["auto"] = 0,
    policy_in_workers: bool | None = None,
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
