"""Running mean and variance kept in env wrappers: Gymnasium's `NormalizeObservation` and those like it."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback.envs.layers import SubprocessEnvs, all_layers, remote_envs
from rl_eval_callback.envs.wrappers import holds_moments, input_wrappers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_float64, is_env, patched
from rl_eval_callback.support.lazy_torch import Tensor, torch
from rl_eval_callback.support.libraries import integration_of, is_listed
from rl_eval_callback.support.trees import Array, Tree

WHOLE = ""
"""The key of the moments of an observation that is one array."""


class Moments(NamedTuple):
    mean: Array
    var: Array
    samples: float


@dataclass(frozen=True, eq=False)
class FrozenNormalizer(EnvStatistics):
    """A training env's observation statistics. Call it on arrays or tensors, batched or not, or on dicts of them."""

    moments: dict[str, Moments]
    epsilon: float
    clip: float | None = None
    followed_by: tuple[str, ...] = ()
    description: str = "the training env's statistics"
    parts: tuple[dict[str, Moments], ...] = ()
    """Each sub-env's own moments, where `moments` pools several. A resumed fit gets them back."""

    @classmethod
    def of(cls, env: Env) -> "FrozenNormalizer | None":
        if not is_env(env):
            return None
        wrappers, remote = _normalizing_layers(env), _normalizing_remote(env)
        if remote is not None:
            tables, epsilon = remote.get("obs_rms"), remote.get("epsilon")[0]
        elif wrappers:
            tables, epsilon = [wrapper.obs_rms for wrapper in wrappers], getattr(wrappers[0], "epsilon", 1e-8)
        else:
            return None
        changing = [each for each in input_wrappers(env) if each.likely]
        depths = [depth for depth, each in enumerate(changing) if each.normalizes]
        if len(depths) > 1:
            raise EvalError("The training env normalizes its observations twice. Keep one normalizing wrapper.")
        after = [each.name for each in changing[: min(depths, default=0)]]
        # Only another copy of a hand-written wrapper knows its formula.
        after += [type(wrapper).__name__ for wrapper in wrappers[:1] if _update_switch(wrapper) is None]
        clip = integration_of(wrappers[0]).clip_attribute if wrappers else None
        keyed = [_by_key(table) for table in tables]
        return cls(
            {key: _pooled([table[key] for table in keyed]) for key in keyed[0]},
            float(epsilon),
            float(getattr(wrappers[0], clip)) if clip else None,
            tuple(after),
            parts=tuple({key: _pooled([each]) for key, each in table.items()} for table in keyed if len(keyed) > 1),
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "FrozenNormalizer":
        moments, parts = _read(state["moments"]), tuple(map(_read, state.get("parts", ())))
        return cls(moments, state["epsilon"], state["clip"], tuple(state["followed_by"]), parts=parts)

    def state(self) -> dict[str, Any]:
        return {
            "kind": "moments",
            "moments": _written(self.moments),
            "parts": list(map(_written, self.parts)),
            "epsilon": self.epsilon,
            "clip": self.clip,
            "followed_by": list(self.followed_by),
        }

    def __call__(self, observations: Tree) -> Tree:
        if WHOLE in self.moments:
            return self._normalized(observations, self.moments[WHOLE])
        if not isinstance(observations, Mapping) or not self.moments.keys() <= set(observations.keys()):
            raise self._misfit(trees.describe_sizes(observations))
        return {
            key: self._normalized(value, self.moments[key]) if key in self.moments else value
            for key, value in observations.items()
        }

    @property
    def samples(self) -> float:
        return sum(moments.samples for moments in self.moments.values())

    def install(self, env: Env, stack: ExitStack) -> bool:
        wrappers, remote = _normalizing_layers(env), _normalizing_remote(env)
        for wrapper in wrappers:
            changes = {"obs_rms": self._like(wrapper.obs_rms)}
            if (switch := _update_switch(wrapper)) is None:
                for table in _by_key(changes["obs_rms"]).values():
                    table.update = lambda *_, **__: None
            else:
                changes |= {"epsilon": self.epsilon, switch: False, **self._clip_for(wrapper)}
            for name, value in changes.items():
                stack.enter_context(patched(wrapper, name, value))
        if remote is not None:
            remote.patch("obs_rms", self._like(remote.get("obs_rms")[0]), stack)
            remote.patch("epsilon", self.epsilon, stack)
            remote.patch("update_running_mean", False, stack)
        return bool(wrappers or remote)

    def restore(self, env: Env) -> None:
        wrappers, remote = _normalizing_layers(env), _normalizing_remote(env)
        if not wrappers and remote is None:
            raise EvalError("The env has no normalizing wrapper to take the statistics.")
        for wrapper, table in zip(wrappers, self._shared_out([each.obs_rms for each in wrappers]), strict=True):
            wrapper.obs_rms = table
        if remote is not None:
            remote.set("obs_rms", self._shared_out(remote.get("obs_rms")))

    def _shared_out(self, tables: Sequence[Any]) -> list[Any]:
        """Each sub-env's own statistics; or, for another number of them, a share of the pooled ones."""
        if len(tables) != len(self.parts):
            return [self._like(table, shares=len(tables)) for table in tables]
        return [replace(self, moments=part)._like(table) for part, table in zip(self.parts, tables, strict=True)]

    def _clip_for(self, wrapper: Env) -> dict[str, float]:
        attribute = integration_of(wrapper).clip_attribute
        if attribute is None and self.clip is not None:
            raise EvalError(
                f"Training's normalizer clips observations and the evaluation env's {type(wrapper).__name__} does "
                "not. Leave that wrapper out of the evaluation env."
            )
        return {} if attribute is None else {attribute: self.clip or np.inf}

    def _like(self, table: Any, shares: int = 1) -> Any:
        """A copy of a wrapper's `obs_rms` that holds our statistics."""
        table = copy.deepcopy(table)
        own = _by_key(table)
        shapes = {key: np.shape(entry.mean) for key, entry in own.items()}
        if shapes != {key: entry.mean.shape for key, entry in self.moments.items()}:
            raise self._misfit(_sizes(own))
        for key, (mean, var, samples) in self.moments.items():
            own[key].mean, own[key].var, own[key].count = mean.copy(), var.copy(), samples / shares
        return table

    def _normalized(self, values: Array, moments: Moments) -> Array:
        mean, var, _ = moments
        if not isinstance(values, trees.ARRAYS) or tuple(values.shape[values.ndim - mean.ndim :]) != mean.shape:
            raise self._misfit(trees.describe_sizes(values))
        scale = np.sqrt(var + self.epsilon)
        if isinstance(values, Tensor):
            dtype = None if has_float64(values.device) else torch.float32
            mean, scale = (torch.as_tensor(part, dtype=dtype).to(values.device) for part in (mean, scale))
        normalized = (values - mean) / scale
        if self.clip is not None:
            normalized = normalized.clip(-self.clip, self.clip)
        return normalized.float() if isinstance(normalized, Tensor) else normalized.astype(np.float32)

    def _misfit(self, found: str) -> EvalError:
        return EvalError(
            f"The normalizer's statistics are for {_sizes(self.moments)}, but the evaluation env's observation has "
            f"{found}. Build the evaluation env with the same factory as the training env."
        )


def learns_its_own(env: Env) -> bool:
    """Whether the env has a normalizing wrapper, other than one that the user has filled and frozen."""
    for wrapper in _normalizing_layers(env):
        updating = getattr(wrapper, _update_switch(wrapper) or "update_running_mean", True)
        if updating or all(entry.count < 1 for entry in _by_key(wrapper.obs_rms).values()):
            return True
    remote = _normalizing_remote(env)
    return remote is not None and (any(remote.get("update_running_mean")) or remote.get("obs_rms")[0].count < 1)


def _normalizing_layers(env: Env) -> list[Env]:
    return list(filter(holds_moments, all_layers(env)))


def _update_switch(wrapper: Env) -> str | None:
    """The attribute that switches the wrapper's updates off, or None for a hand-written wrapper."""
    integration = integration_of(wrapper)
    return integration.update_switch if is_listed(type(wrapper), integration.normalizers) else None


def _normalizing_remote(env: Env) -> SubprocessEnvs | None:
    remote = remote_envs(env)
    if remote is None or not remote.has("obs_rms"):
        return None
    if not remote.has("update_running_mean"):
        raise EvalError(
            "The sub-envs normalize with a wrapper that we cannot freeze in another process. Use Gymnasium's "
            "NormalizeObservation, or a SyncVectorEnv."
        )
    return remote


def _written(moments: Mapping[str, Moments]) -> dict[str, Any]:
    return {
        key: {"mean": torch.tensor(mean), "var": torch.tensor(var), "count": samples}
        for key, (mean, var, samples) in moments.items()
    }


def _read(stored: Mapping[str, Any]) -> dict[str, Moments]:
    return {
        key: Moments(trees.to_numpy(entry["mean"]), trees.to_numpy(entry["var"]), entry["count"])
        for key, entry in stored.items()
    }


def _by_key(table: Any) -> dict[str, Any]:
    return table if isinstance(table, dict) else {WHOLE: table}


def _sizes(table: Mapping[str, Any]) -> str:
    means = {key: np.asarray(entry.mean)[None] for key, entry in table.items()}
    return trees.describe_sizes(means.get(WHOLE, means))


def _pooled(parts: Sequence[Any]) -> Moments:
    """The moments of all that the parts have seen."""
    if len(parts) == 1:
        return Moments(np.array(parts[0].mean), np.array(parts[0].var), float(parts[0].count))
    counts = [float(part.count) for part in parts]
    means = np.array([part.mean for part in parts], dtype=np.float64)
    mean = np.average(means, axis=0, weights=counts)
    var = np.average(np.array([part.var for part in parts]) + (means - mean) ** 2, axis=0, weights=counts)
    return Moments(np.asarray(mean), np.asarray(var), sum(counts))
