"""ALE's vector env. It clips rewards by default, inside its C++ core, where nothing can read beneath."""

from typing import Any

from rl_eval_callback.envs.gymnasium_batch import GymnasiumBatch
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a

_DEFAULTS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}


class AleBatch(GymnasiumBatch):
    kind = "ALE's vector env"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # The env keeps none of these options; only the spec that `make_vec` attaches tells them.
        options = getattr(self._core.spec, "kwargs", {})
        switched_on = [name for name, default in _DEFAULTS.items() if options.get(name, default)]
        if switched_on:
            raise EvalError(
                "ALE's vector env gives the raw score of whole games only with "
                f"{' and '.join(switched_on)} off, which we can see only if `make_vec` built it. Write "
                f"`gymnasium.make_vec(env_id, num_envs, {', '.join(f'{name}=False' for name in switched_on)})`."
            )
        if self._core.batch_size != self.count:
            raise EvalError("ALE's vector env must step all its rows together. Leave `batch_size` out.")

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_a(layers(env)[-1], "AtariVectorEnv")
