"""ALE's vector env. It clips rewards by default, inside its C++ core, where nothing can read beneath."""

from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import core_of
from rl_eval_callback.envs.vector import VectorAdapter
from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import Env, is_a
from rl_eval_callback.support.libraries import Integration

_DEFAULTS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}


class Ale(Integration):
    packages = ("ale_py",)

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return AleAdapter if is_a(core_of(env), "AtariVectorEnv") else None


class AleAdapter(VectorAdapter):
    kind = "ALE's vector env"

    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        # The env keeps none of these options; only the spec that `make_vec` attaches tells them.
        options = getattr(self.core.spec, "kwargs", {})
        switched_on = [name for name, default in _DEFAULTS.items() if options.get(name, default)]
        if switched_on:
            # Also one that is off already, since the line would otherwise bring its default back.
            written = ", ".join(
                f"{name}=False" for name, default in _DEFAULTS.items() if default or name in switched_on
            )
            raise EvalError(
                "ALE's vector env gives the raw score of whole games only with "
                f"{' and '.join(switched_on)} off, which we can see only if `make_vec` built it. Write "
                f"`gymnasium.make_vec(env_id, num_envs, {written})`, with your other options as they are."
            )
        if self.core.batch_size != self.rows:
            raise EvalError("ALE's vector env must step all its rows together. Leave `batch_size` out.")
