"""Read the subject off a LightningModule, along with what the module tells about its training."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from rl_eval_callback.envs.training import Training
from rl_eval_callback.foreign import attributes_of, is_env
from rl_eval_callback.isolation.reach import Reach, is_library
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.policies.pinning import mean_of
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.selectors import select

_NOT_FOR_TRAINING = re.compile(r"eval|test|(^|[_.])val(id\w*)?($|[_.])|video|render")
_NOT_FOR_OBSERVATIONS = re.compile(
    r"critic|value|reward|target|(^|[_.])(ret|return|adv|advantage|action|rnd|disc|amp)s?($|[_.])"
)


def subject_of(config: Config, module: nn.Module) -> Subject:
    policy = module if config.policy is None else select("policy", config.policy, module)
    return Subject.of(policy, select("normalizer", config.normalizer, module), module)


def surveyed(subject: Subject, config: Config, module: nn.Module, *data: Any) -> Training:
    """What the evaluation env and the normalizer are checked against. `data` may hold envs too."""
    envs = [env for holder in (module, *data) for env in envs_of(holder)]
    found = Training.of(env for path, env in envs if not _NOT_FOR_TRAINING.search(path))
    named = subject.training
    training = Training(tuple(dict.fromkeys(named.wrappers + found.wrappers)), named.cores | found.cores)
    if config.normalizer is not None:
        return training
    unused = {
        path: size
        for path, value in _attributes(module, depth=2)
        if not _is_used(value, subject.reach) and not _NOT_FOR_OBSERVATIONS.search(path)
        if not type(value).__module__.startswith("torch.")
        and (size := math.prod(getattr(mean_of(value), "shape", ()))) > 1
    }
    return replace(training, unused_normalizers=unused)


def _is_used(value: Any, reach: Reach) -> bool:
    """All of a network's children are within reach, also one that its code never names."""
    holders = [
        (holder, name) for holder in reach.objects.values() for name, each in _members(holder).items() if each is value
    ]
    named = (name in reach.names or is_library(type(holder).__module__) for holder, name in holders)
    return value in reach and (not holders or any(named))


def envs_of(holder: Any) -> list[tuple[str, Any]]:
    return [(path, value) for path, value in _attributes(holder, depth=2) if is_env(value)]


def _members(holder: Any) -> dict[str, Any]:
    attributes = attributes_of(holder)
    return {**attributes, **attributes.get("_modules", {}), **attributes.get("_buffers", {})}


def _attributes(holder: Any, depth: int, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in _members(holder).items():
        if isinstance(value, list | tuple) and value and is_env(value[0]):
            yield from ((f"{path}{name}", env) for env in value)
        elif name != "_trainer":
            yield f"{path}{name}", value
            if depth > 1 and not is_env(value) and not is_library(type(value).__module__):
                yield from _attributes(value, depth - 1, f"{path}{name}.")
