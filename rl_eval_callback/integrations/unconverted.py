"""Envs of libraries that Gymnasium's API has to be put around first: the old `gym`, dm_env and PettingZoo."""

import gymnasium

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import Env, is_a, is_env, parameters_of
from rl_eval_callback.support.libraries import Integration


class Unconverted(Integration):
    def refuse_env(self, env: Env) -> None:
        cls = type(env)
        if not hasattr(cls, "step") or isinstance(env, gymnasium.vector.VectorEnv):
            return
        if (
            isinstance(env, gymnasium.Env)
            and not hasattr(env, "num_envs")
            and list(parameters_of(cls.reset)) == ["self"]
        ):
            raise EvalError(
                "The env has the old `gym` API. Let it have `reset(self, *, seed=None, options=None)`, which returns "
                "(observation, info), and a `step` that returns (observation, reward, terminated, truncated, info)."
            )
        if not is_env(env) or (is_a(env, "Env") and not isinstance(env, gymnasium.Env)):
            if hasattr(env, "possible_agents") or is_a(env, "ParallelEnv", "AECEnv"):
                raise EvalError(
                    "This is a PettingZoo env, and we score one policy on a Gymnasium env. Wrap it in a "
                    "`gymnasium.Env` whose observation and action are dicts by agent and whose reward is the team's "
                    "sum, or in one that plays the other agents itself."
                )
            if hasattr(cls, "observation_spec") and hasattr(cls, "action_spec"):
                raise EvalError("This is a dm_env env. Convert it: `shimmy.DmControlCompatibilityV0(env)`.")
            if hasattr(env, "action_space") and not hasattr(env, "num_envs"):
                version = 26 if "seed" in parameters_of(env.reset) else 21
                raise EvalError(
                    f"This is an env of the old `gym`, or at least no `gymnasium.Env`. Convert it: "
                    f"`shimmy.GymV{version}CompatibilityV0(env=env)`."
                )
