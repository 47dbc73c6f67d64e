"""Look through the transforms of a TorchRL env."""

import re
from typing import Any

from rl_eval_callback.support.foreign import is_a

NORMALIZERS = frozenset({"VecNormV2", "VecNorm", "ObservationNorm"})

Key = tuple[str, ...]


def key_of(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def is_reward(key: Any) -> bool:
    return key_of(key)[-1] == "reward"


def transforms_of(holder: Any) -> list[Any]:
    """Those of an env, a `Compose` or a lone transform, in the order in which they see an observation."""
    if is_a(holder, "TransformedEnv"):
        return [*transforms_of(holder.base_env), *transforms_of(holder.transform)]
    if not is_a(holder, "Transform") or not hasattr(holder, "in_keys_inv"):  # Other libraries use the name too.
        return []
    return [each for part in holder for each in transforms_of(part)] if is_a(holder, "Compose") else [holder]


def normalizes_observations(transform: Any) -> bool:
    return is_a(transform, *NORMALIZERS) and not all(map(is_reward, transform.in_keys))


def base_of(env: Any) -> Any:
    return base_of(env.base_env) if is_a(env, "TransformedEnv") else env


def hidden_names(env: Any) -> set[str]:
    """The classes inside a SerialEnv's or ParallelEnv's sub-envs. Their `str` is the only account that it keeps."""
    base = base_of(env)
    return set(re.findall(r"(\w+)\(", repr(base))) if is_a(base, "BatchedEnvBase") else set()
