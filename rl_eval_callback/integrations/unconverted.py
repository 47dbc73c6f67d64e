"""Envs of libraries that Gymnasium's API has to be put around first: the old `gym`, dm_env and PettingZoo."""

import gymnasium

from rl_eval_callback.envs.adapter import GYMNASIUMS_API
from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import Env, is_a, is_env, package_of, parameters_of
from rl_eval_callback.support.libraries import Integration

_BY_HAND = f"Wrap it in a `gymnasium.Env`. {GYMNASIUMS_API}"


class Unconverted(Integration):
    """Refuses such an env, with the way to convert it."""

    def refuse_env(self, env: Env) -> None:
        cls = type(env)
        if not hasattr(cls, "step") or isinstance(env, gymnasium.vector.VectorEnv):
            return
        if (
            isinstance(env, gymnasium.Env)
            and not hasattr(env, "num_envs")
            and list(parameters_of(cls.reset)) == ["self"]
        ):
            raise EvalError(f"The env has the old `gym` API. {GYMNASIUMS_API}")
        if not is_env(env) or (is_a(env, "Env") and not isinstance(env, gymnasium.Env)):
            if hasattr(env, "possible_agents") or is_a(env, "ParallelEnv", "AECEnv"):
                raise EvalError(
                    "This is a PettingZoo env, and we score one policy on a Gymnasium env. Wrap it in a "
                    "`gymnasium.Env` whose observation and action are dicts by agent and whose reward is the team's "
                    "sum, or in one that plays the other agents itself."
                )
            if hasattr(cls, "observation_spec") and hasattr(cls, "action_spec"):
                raise EvalError(f"This is a dm_env env. {_for_dm_env(env)}")
            if hasattr(env, "action_space") and not hasattr(env, "num_envs"):
                raise EvalError(f"This is an env of the old `gym`, or at least no `gymnasium.Env`. {_for_gym(env)}")


def _for_dm_env(env: Env) -> str:
    """The advice for a dm_env env. Shimmy converts only dm_control's."""
    return "Convert it: `shimmy.DmControlCompatibilityV0(env)`." if hasattr(env, "physics") else _BY_HAND


def _for_gym(env: Env) -> str:
    """The advice for an old `gym` env. Shimmy needs `gym`'s own spaces and, before 0.26, a `seed` method."""
    core: Env = getattr(env, "unwrapped", env)  # A wrapper's `reset` takes any keywords.
    parameters = parameters_of(core.reset)
    version = 26 if "seed" in parameters and "return_info" not in parameters else 21
    if package_of(type(env.action_space)) != "gym" or (version == 21 and not hasattr(core, "seed")):
        return _BY_HAND
    return f"Convert it: `shimmy.GymV{version}CompatibilityV0(env=env)`."
