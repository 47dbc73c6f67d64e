"""Are the episodes independent of each other? These findings judge the evidence that `envs/starts` collects."""

from rl_eval_callback.envs.slots import ONE_ENV_FOR_EACH_PROCESS
from rl_eval_callback.envs.starts.evidence import GeneratorStates, Meddling
from rl_eval_callback.errors import Finding

ROWS_IN_STEP = Finding(
    "row_tasks",
    "All rows of the vector env walk through the same starts together, so a round plays one start many times. "
    "Pass the factory of one single env as `env`.",
)


def copies_share_a_world(evidence: Meddling) -> Finding | None:
    """Find an episode that repeats on its own, but not while another copy of the env is reset and stepped."""
    if evidence.alone == evidence.again != evidence.meddled:
        cause = "Copies of the env share one world: stepping one changes another."
        return Finding("shared_world", f"{cause} {ONE_ENV_FOR_EACH_PROCESS}")
    return None


def rows_share_a_world(evidence: Meddling) -> Finding | None:
    """Find rows that affect each other. Counting each as an episode would make the intervals too narrow."""
    if evidence.alone == evidence.again != evidence.meddled:
        return Finding(
            "shared_world",
            "One row's actions change what the other rows of the vector env see or earn, as with the agents of one "
            "game. So its rows are no episodes of their own. Pass the factory of a `gymnasium.Env` that plays one "
            "whole game: its observation and action hold all the agents', and its reward is the team's.",
        )
    return None


def unseeded_steps(used: GeneratorStates, new: GeneratorStates, other: GeneratorStates) -> Finding | None:
    """Find a generator that steps draw from, and that only the env's constructor seeds.

    New envs would give every episode the same draws, and a used one would give each evaluation others.
    """
    # One that differs between new envs too, such as a space's, is not seeded by the constructor.
    if any(used.get(path, state) != state == other.get(path) for path, state in new.items()):
        return Finding(
            "env_generator",
            "The env draws in its steps from a generator that its constructor seeds and `reset` does not, so every "
            "episode on a new env would get the same draws. Seed that generator from the `seed` of `reset`, or pass "
            "a factory that has a `seed` parameter without a default.",
        )
    return None
