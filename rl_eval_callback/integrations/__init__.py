"""All that we know of each library, one file for each. None of them is imported: its objects are recognised."""

from rl_eval_callback.integrations.ale import Ale
from rl_eval_callback.integrations.embodichain import EmbodiChain
from rl_eval_callback.integrations.envpool import EnvPool
from rl_eval_callback.integrations.gymnasium import Gymnasium
from rl_eval_callback.integrations.isaac import IsaacLab
from rl_eval_callback.integrations.maniskill import ManiSkill
from rl_eval_callback.integrations.rsl_rl import RslRl
from rl_eval_callback.integrations.sb3 import StableBaselines3
from rl_eval_callback.integrations.torchrl import TorchRL
from rl_eval_callback.integrations.unconverted import Unconverted

# Gymnasium is last, since the others' classes derive from its own.
INTEGRATIONS = (
    *(StableBaselines3(), TorchRL(), RslRl(), EnvPool(), Ale(), ManiSkill()),
    *(IsaacLab(), EmbodiChain(), Unconverted(), Gymnasium()),
)
