"""Look through the transforms of a TorchRL env."""

import re
from collections.abc import Mapping
from typing import Any

from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_a

NORMALIZERS = frozenset({"VecNormV2", "VecNorm", "ObservationNorm"})
_STATISTICS = ("loc", "scale", "standard_normal")

Key = tuple[str, ...]


def key_of(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def is_reward(key: Any) -> bool:
    return key_of(key)[-1] == "reward"


def transforms_of(holder: Any) -> list[Any]:
    """The transforms of an env, a `Compose` or a lone transform, in the order in which they see an observation."""
    if is_a(holder, "TransformedEnv"):
        return [*transforms_of(holder.base_env), *transforms_of(holder.transform)]
    if not is_a(holder, "Transform") or not hasattr(holder, "in_keys_inv"):  # Other libraries use the name too.
        return []
    return [each for part in holder for each in transforms_of(part)] if is_a(holder, "Compose") else [holder]


def normalizes_observations(transform: Any) -> bool:
    return is_a(transform, *NORMALIZERS) and not all(map(is_reward, transform.in_keys))


def name_of(transform: Any) -> str:
    """A transform's name.

    That of an ObservationNorm has a digest of its statistics, so that two envs can be compared.
    """
    is_known = is_a(transform, "ObservationNorm") and transform.initialized
    return _with_statistics(dict(transform.named_buffers())) if is_known else type(transform).__name__


def hidden_normalizers(env: Any) -> list[str]:
    """The names of the normalizers in the sub-envs. Their statistics show only once training has started them."""
    names, base = hidden_names(env) & NORMALIZERS, base_of(env)
    is_mixed = is_a(base, "BatchedEnvBase") and "EnvMetaData" in repr(base)  # Several factories leave no account.
    if not ("ObservationNorm" in names or is_mixed) or base.is_closed:
        return sorted(names)
    rows = []
    for state in base.state_dict().values():
        prefixes = [key.removesuffix("standard_normal") for key in state if key.endswith("standard_normal")]
        buffers = ({name: state[prefix + name] for name in _STATISTICS} for prefix in prefixes)
        rows.append(tuple(map(_with_statistics, buffers)))
    return [*sorted(names - {"ObservationNorm"}), *(name for row in dict.fromkeys(rows) for name in row)]


def _with_statistics(buffers: Mapping[str, Any]) -> str:
    if any(trees.is_lazy(buffers[name]) for name in _STATISTICS):
        return "ObservationNorm"
    return f"ObservationNorm(statistics {trees.digest([buffers[name].float() for name in _STATISTICS]) % 2**32:08x})"


def base_of(env: Any) -> Any:
    return base_of(env.base_env) if is_a(env, "TransformedEnv") else env


def hidden_names(env: Any) -> set[str]:
    """The classes inside a SerialEnv's or ParallelEnv's sub-envs. Their `str` is the only account that it keeps."""
    base = base_of(env)
    return set(re.findall(r"(\w+)\(", repr(base))) if is_a(base, "BatchedEnvBase") else set()
