"""The table of settings: each one's name, type, default, parser and help.

The command's flags, the hparams that we read and log, what a checkpoint stores and the docstrings are made from it. A
new setting needs a row here, and a keyword in the public signatures, which are written out for editors and mypy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_eval_callback.settings import parsers
from rl_eval_callback.settings.declaring import Flag, row, rows_of
from rl_eval_callback.settings.parsers import Parser

DEFAULT_INTERVAL = 1000
MAX_EPISODES = 10_000_000
MAX_SEED = 2**32 - 1 - MAX_EPISODES  # NumPy's global generator, which many envs seed, takes 32 bits.

Options = dict[str, Any]
ResetOptions = Options | Sequence[Options] | Callable[[int], Options] | str
EpisodeFunction = Callable[[Any], Any]
"""A function of one episode, which it is given as a TensorDict."""

_BACKENDS = ("local", "ray")
_OF_A_TASK = ("env_kwargs", "reset_options", "num_episodes", "max_episode_steps")
_NUMBER, _SWITCH = Flag("N"), Flag(reads="switch")


def _between(low: int, high: int) -> Parser:
    return partial(parsers.whole_number, low=low, high=high)


def _tasks(name: str, value: Any) -> dict[str, dict[str, Any]]:
    return parsers.tasks(name, value, {each: TABLE[each].parser for each in _OF_A_TASK})


@dataclass(frozen=True, kw_only=True)
class OfTheCallback:
    """The settings that say what is evaluated, and when."""

    env: Any = row(
        None,
        parsers.selector,
        "A Gymnasium id, or a factory's import path.",
        "Also a spec, the factory itself, or a built env, which is left open. A factory is given `num_envs`, `seed` "
        "and `render_mode` where it has such parameters; a `seed` with a default is left alone.",
        Flag(),
        may_be_function=True,
        may_hold_arrays=True,
    )
    policy: Any = row(
        None,
        parsers.selector,
        "The policy's attribute path on the module.",
        "Also a function of the module, or its import path. By default, the module itself.",
        Flag("PATH", "Write a function of the module as package.module:function."),
        may_be_function=True,
    )
    normalizer: Any = row(
        None,
        parsers.selector,
        "The attribute path of the normalizer, or of the training env that holds it.",
        "Also a function of the module, its import path, or the object itself.",
        Flag("PATH", "Write a function of the module as package.module:function."),
        may_be_function=True,
    )
    step_counter: Any = row(
        None, parsers.selector, "An attribute path or a function of the module.", "By default `trainer.global_step`."
    )
    every_n_epochs: int | None = row(None, _between(1, 10**18), "Evaluate by epochs instead of steps.")
    every_n_steps: int | None = row(
        None,
        _between(1, 10**18),
        "Evaluate whenever the counter crosses a multiple of this.",
        f"By default {DEFAULT_INTERVAL}.",
    )
    during_validation: bool = row(False, parsers.flag, "Evaluate in Lightning's validation loop instead.")
    start_after: int = row(0, _between(0, 10**18), "Nothing is played before the schedule's counter reaches this.")
    background: bool = row(False, parsers.flag, "Evaluate a snapshot in other processes while training goes on.")


@dataclass(frozen=True, kw_only=True)
class OfAnEvaluation:
    """The settings that say which episodes are played, by whom, and what is read from them."""

    env_kwargs: dict[str, Any] = row(
        {},
        parsers.keywords,
        "Passed to `gymnasium.make` or the factory.",
        flag=Flag("JSON", "As in '{\"g\": 9.8}'.", "json"),
        may_hold_arrays=True,
    )
    num_episodes: int = row(
        32,
        _between(1, MAX_EPISODES),
        "Exactly this many are scored, for each task.",
        "With a list of `reset_options`, the default is its length.",
        _NUMBER,
    )
    num_envs: int | None = row(
        None,
        _between(1, 2**20),
        "Rows of a batch.",
        "A vector env that is not told `num_envs` brings its own.",
        _NUMBER,
    )
    seed: int = row(1_000_000, _between(0, MAX_SEED), "Episode `i` starts from `seed + i`.", flag=_NUMBER)
    max_episode_steps: int | None = row(
        None, _between(1, 10**9), "Our own cap on an episode. It never lifts the env's limit.", flag=_NUMBER
    )
    deterministic: bool = row(
        True, parsers.flag, "If this is off, actions are sampled, from seeded generators.", flag=_SWITCH
    )
    epsilon: float = row(
        0.0,
        parsers.probability,
        "The chance, at each step, of a uniformly random action among those that the env's mask allows.",
        "It is drawn from the episode's seed.",
        Flag("P"),
    )
    batched: bool = row(
        True, parsers.flag, "If this is off, the policy is given one observation, without a batch axis.", flag=_SWITCH
    )
    clip_actions: bool | None = row(
        None,
        parsers.flag,
        "Whether to clip actions to a `Box`.",
        "By default we do what training is seen to do.",
        _SWITCH,
    )
    n_obs_steps: int | None = row(
        None,
        _between(1, 10**4),
        "The policy is given this many observations, as `[rows, n_obs_steps, ...]`, oldest first.",
        flag=_NUMBER,
    )
    n_action_steps: int | None = row(
        None,
        _between(1, 10**4),
        "The policy returns `[rows, horizon, ...]`, of which this many are played before its next call.",
        flag=_NUMBER,
    )
    tasks: dict[str, dict[str, Any]] = row(
        {},
        _tasks,
        "A suite of envs.",
        f"A list of ids, or a mapping from a name to an env or to overrides of `env`, `{'`, `'.join(_OF_A_TASK)}`.",
        Flag("NAME,NAME", "Some of the stored tasks, Gymnasium ids, or JSON.", "json or names"),
    )
    reset_options: ResetOptions | None = row(
        None,
        parsers.reset_options,
        "The `options` of `reset`: a dict, a list with one for each episode, or a function of its index.",
        flag=Flag("JSON", "Write a function as package.module:name.", "json or text"),
        may_be_function=True,
        may_hold_arrays=True,
    )
    keep_envs: bool = row(
        True,
        parsers.flag,
        "If this is off, the envs are closed after each task, so that at most `num_envs` are open.",
        flag=_SWITCH,
    )
    episode_metrics: dict[str, EpisodeFunction | str] = row(
        {},
        parsers.episode_metrics,
        "A mapping from a name to a function of one episode's TensorDict.",
        flag=Flag("JSON", 'As in \'{"peak": "my_project:peak"}\'.', "json"),
    )
    success: EpisodeFunction | str | None = row(
        None,
        parsers.success,
        "A dotted key of `info`, or a function of the episode.",
        flag=Flag("KEY", "Write a function as package.module:name."),
        may_be_function=True,
    )
    stop_on_success: bool = row(
        False, parsers.flag, "An episode ends at the first step whose `info` reports success.", flag=_SWITCH
    )
    skip_checks: list[str] = row(
        [],
        parsers.check_names,
        "The names of checks that are wrong about your code. A refusal gives its check's name.",
        flag=Flag("NAME,NAME"),
    )
    info_keys: dict[str, str] = row(
        {},
        parsers.info_keys,
        "More `info` values to average.",
        'A list, or a mapping to "last", "sum", "mean" or "max".',
        Flag("KEY,KEY"),
    )
    num_workers: int = row(
        0,
        parsers.workers,
        'Processes that play episodes; "auto" is the usable cores.',
        flag=Flag("N", overrides_stored=False),
    )
    policy_in_workers: bool | None = row(
        None,
        parsers.flag,
        "If this is off, the policy stays in this process, and the workers only step envs.",
        "By default it is off for a policy on an accelerator.",
        _SWITCH,
    )
    backend: str = row(
        "local",
        partial(parsers.choice, choices=_BACKENDS),
        '"ray" puts the workers on a Ray cluster.',
        flag=Flag(choices=_BACKENDS, overrides_stored=False),
    )
    worker_timeout: int = row(
        300,
        _between(1, 10**6),
        "Seconds that a worker may go without a step before it is stopped.",
        flag=Flag("N", overrides_stored=False),
    )
    num_videos: int = row(0, _between(0, 16), "Episodes to film: the worst, the best, the median.")
    trajectories: bool = row(False, parsers.flag, "Keep every step, as one TensorDict for each episode of the result.")


TABLE = rows_of(OfTheCallback) | rows_of(OfAnEvaluation)
