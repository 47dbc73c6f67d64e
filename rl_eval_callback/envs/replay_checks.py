"""What else can be behind an env that does not repeat itself. Each of these is a check that `FreshEnvs` runs."""

from collections.abc import Callable

import gymnasium as gym

from rl_eval_callback.envs.adapter import Adapter
from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.envs.replay import EnvCopy, Recording
from rl_eval_callback.envs.source import EnvSource, Reopen
from rl_eval_callback.errors import Checks, EvalError, quote
from rl_eval_callback.support.generators import generator_state, kept_generators
from rl_eval_callback.support.trees import Tree

ONE_ENV_FOR_EACH_PROCESS = (
    "Give each env a process of its own: pass `num_envs=1`, with `num_workers=1` or more so that it is not training's."
)
_STEPS = 32


def one_instance(error: BaseException) -> EvalError:
    return EvalError(f"The env cannot be built while another copy is open. {ONE_ENV_FOR_EACH_PROCESS} ({quote(error)})")


def refuse_shared_world(recording: Recording, new_copy: Callable[[], EnvCopy], other: EnvCopy, checks: Checks) -> None:
    """An episode that repeats on its own must also repeat while another copy is reset and stepped."""

    def transcript(between: Callable[[Tree], object]) -> list[int]:
        copy = new_copy()
        copy.reset(recording.seed)
        return recording.transcript(copy, _STEPS, between)

    def meddle(action: Tree) -> None:
        with kept_generators():
            other.reset(recording.seed + 1)
            other.step(action)

    alone = transcript(lambda _: None)
    if alone == transcript(lambda _: None) != transcript(meddle):
        checks.fail(
            "shared_world",
            f"Copies of the env share one world: stepping one changes another. {ONE_ENV_FOR_EACH_PROCESS}",
        )


def generators_after_reset(copy: EnvCopy, seed: int) -> list[bytes]:
    from rl_eval_callback.support.walking.structure import Structure  # It imports torch.

    copy.reset(seed)
    attributes = [
        value
        for layer in all_layers(copy.adapter.env)
        for value in vars(layer).values()
        if not isinstance(value, gym.Space | gym.Env)
    ]
    return [generator_state(each) for each in Structure({"env": tuple(attributes)}, through_code=False).generators]


def refuse_own_generator(on_used_env: list[bytes], new_copy: Callable[[], EnvCopy], seed: int, checks: Checks) -> None:
    """New envs would give every episode the same draws, and a used one would give each evaluation others."""
    first, second = (generators_after_reset(new_copy(), seed) for _ in range(2))
    # One that differs between new envs too, such as a space's, is not seeded by the constructor.
    alike = len(on_used_env) == len(first) == len(second)
    if alike and any(used != one == other for used, one, other in zip(on_used_env, first, second, strict=True)):
        checks.fail(
            "env_generator",
            "The env draws in its steps from a generator that its constructor seeds and `reset` does not, so every "
            "episode on a new env would get the same draws. Seed that generator from the `seed` of `reset`, or pass "
            "a factory that has a `seed` parameter without a default.",
        )


def refuse_rows_in_step(source: EnvSource, adapter: Adapter, checks: Checks) -> None:
    if isinstance(adapter.core, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) and not source.must_split:
        raise Reopen(source, must_split=True, may_split=True)
    checks.fail(
        "row_tasks",
        "All rows of the vector env walk through the same starts together, so a round plays one start many times. "
        "Pass the factory of one single env as `env`.",
    )
