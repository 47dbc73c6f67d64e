"""All that we know of each library, one file for each. None of them is imported: its objects are recognised."""

from pkgutil import resolve_name

from rl_eval_callback.support.libraries import Integration, register

BUILT_ON_TORCH = (
    *("sb3:StableBaselines3", "torchrl:TorchRL", "rsl_rl:RslRl"),
    *("maniskill:ManiSkill", "isaac:IsaacLab", "isaac:Mjlab", "embodichain:EmbodiChain"),
)
# Gymnasium is last, since the others' classes derive from its own.
OTHERS = ("envpool:EnvPool", "ale:Ale", "unconverted:Unconverted", "gymnasium:Gymnasium")


def load(with_torch: bool) -> list[Integration]:
    names = BUILT_ON_TORCH + OTHERS if with_torch else OTHERS
    return [resolve_name(f"{__name__}.{name}")() for name in names]


register(load)
