"""TorchRL's `VecNormV2` and `ObservationNorm`, named alone, in a `Compose` or through their env."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rl_eval_callback.errors import EvalError
from rl_eval_callback.integrations.torchrl.transforms import (
    NORMALIZERS,
    Key,
    hidden_names,
    is_reward,
    key_of,
    normalizes_observations,
    transforms_of,
)
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_float64, is_a, patched
from rl_eval_callback.support.trees import Tree


class Affine(NamedTuple):
    """What a transform does to one key."""

    source: Key
    target: Key
    loc: torch.Tensor
    scale: torch.Tensor
    standardizes: bool

    def __call__(self, values: Any) -> Any:
        tensor = torch.as_tensor(values)
        dtype = None if has_float64(tensor.device) else torch.float32
        loc, scale = (part.to(dtype=dtype).to(tensor.device) for part in (self.loc, self.scale))
        try:
            result = (tensor - loc) / scale if self.standardizes else tensor * scale + loc
        except RuntimeError:
            result = None
        if result is None or result.shape != tensor.shape:
            raise _misfit(f"shape {tuple(loc.shape)} under {_dotted(self.source)}", f"shape {tuple(tensor.shape)}")
        return result if tensor is values else result.numpy()


class Stage(NamedTuple):
    """One transform. `running` is what a `VecNormV2` needs to carry on learning."""

    maps: tuple[Affine, ...]
    running: dict[str, torch.Tensor]

    def step(self, _: Any, tensordict: Any) -> Any:
        """Stands in for the transform's `_step` and `_reset`."""
        for affine in self.maps:
            if (values := tensordict.get(affine.source, None)) is not None:
                tensordict.set(affine.target, affine(values))
        return tensordict


@dataclass(frozen=True, eq=False)
class FrozenTransforms(EnvStatistics):
    """A frozen copy of TorchRL's normalizing transforms.

    Call it on a dict of observations or, if the transforms read one key, on that key's array or tensor.
    """

    stages: tuple[Stage, ...]
    followed_by: tuple[str, ...] = ()
    description: str = "the training env's TorchRL statistics"

    @classmethod
    def of(cls, holder: Any) -> "FrozenTransforms | None":
        _refuse_hidden(holder, NORMALIZERS)
        normalizers = _normalizers(holder)
        if not normalizers:
            return None
        stages = tuple(map(_stage, normalizers))
        targets = {affine.target for stage in stages for affine in stage.maps}
        container = vars(holder).get("_container")  # A transform's weak reference to its env or Compose.
        everything = transforms_of((container and container()) or holder)
        later = everything[everything.index(normalizers[0]) :] if normalizers[0] in everything else []
        followers = [each for each in later if each not in normalizers and not is_a(each, "DTypeCastTransform")]
        return cls(stages, tuple(type(each).__name__ for each in followers if targets & set(map(key_of, each.in_keys))))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "FrozenTransforms":
        stages = (Stage(tuple(Affine(**each) for each in stage["maps"]), stage["running"]) for stage in state["stages"])
        return cls(tuple(stages), tuple(state["followed_by"]))

    def state(self) -> dict[str, Any]:
        stages = [{"maps": [each._asdict() for each in maps], "running": running} for maps, running in self.stages]
        return {"kind": "torchrl", "stages": stages, "followed_by": list(self.followed_by)}

    def __call__(self, observations: Tree) -> Tree:
        maps = [affine for stage in self.stages for affine in stage.maps]
        bare = not isinstance(observations, Mapping)
        tree = _with({}, maps[0].source, observations) if bare else observations
        for affine in maps:
            if (values := _under(tree, affine.source)) is None:
                raise _misfit(f"the key {_dotted(affine.source)}", trees.describe_sizes(observations))
            tree = _with(tree, affine.target, affine(values))
        in_place = all(affine.source == affine.target for affine in maps)
        return _under(tree, maps[0].source) if bare and in_place else tree

    @property
    def samples(self) -> float:
        running = (entry for stage in self.stages for entry in stage.running.items())
        return float(sum(value.sum() for name, value in running if name.startswith("count")))

    def install(self, env: Env, stack: ExitStack) -> bool:
        _refuse_hidden(env, NORMALIZERS)
        own = _normalizers(env)
        if not own:
            return False
        for transform, stage in self._paired(own):
            stack.enter_context(patched(transform, "_step", stage.step))
            stack.enter_context(patched(transform, "_reset", stage.step))
            if is_a(transform, "ObservationNorm"):  # The env's spec is computed through it.
                stack.enter_context(patched(transform, "_apply_transform", stage.maps[0]))
        return True

    def restore(self, env: Env) -> None:
        for transform, (maps, running) in self._paired(_normalizers(env)):
            if is_a(transform, "VecNormV2") != bool(running):
                raise EvalError(f"The stored statistics did not come from a {type(transform).__name__}.")
            if not running:
                device = transform.standard_normal.device
                transform.loc, transform.scale = (part.to(device, copy=True) for part in (maps[0].loc, maps[0].scale))
            elif transform._loc is None:
                transform.set_extra_state({name: value.clone() for name, value in running.items()})
                transform.initialized.fill_(True)
            else:  # In place, since workers may share these tensors.
                for name, value in transform.get_extra_state().items():
                    value.copy_(running[name])

    def _paired(self, transforms: list[Any]) -> list[tuple[Any, Stage]]:
        ours = [[_dotted(affine.source) for affine in stage.maps] for stage in self.stages]
        theirs = [[_dotted(source) for source, _ in _key_pairs(transform)] for transform in transforms]
        if ours != theirs:
            raise _misfit(f"transforms of the keys {ours}", f"transforms of the keys {theirs}")
        return list(zip(transforms, self.stages, strict=True))


def learns_its_own(env: Env) -> bool:
    _refuse_hidden(env, NORMALIZERS - {"ObservationNorm"})
    return any(
        not each.initialized if is_a(each, "ObservationNorm") else not each.frozen or _is_blank(each)
        for each in _normalizers(env)
    )


def _normalizers(holder: Any) -> list[Any]:
    return list(filter(normalizes_observations, transforms_of(holder)))


def _key_pairs(transform: Any) -> list[tuple[Key, Key]]:
    pairs = zip(transform.in_keys, transform.out_keys, strict=False)
    return [(key_of(source), key_of(target)) for source, target in pairs if not is_reward(source)]


def _is_blank(transform: Any) -> bool:
    if not is_a(transform, "VecNormV2"):
        return False
    return getattr(transform, "_loc", None) is None or not transform._count.any()


def _stage(transform: Any) -> Stage:
    pairs = _key_pairs(transform)
    if is_a(transform, "ObservationNorm"):
        if not transform.initialized:
            raise EvalError("The ObservationNorm has no statistics yet. Call its `init_stats` before training starts.")
        loc, scale, standardizes = _copy(transform.loc), _copy(transform.scale), bool(transform.standard_normal)
        return Stage(tuple(Affine(*pair, loc, scale, standardizes) for pair in pairs), {})
    if not is_a(transform, "VecNormV2") or not transform.stateful or transform._loc is None:
        raise EvalError(
            f"This {type(transform).__name__} keeps no statistics that we can copy. Use `VecNormV2(in_keys)`, with "
            "`stateful=True`, as a transform of the training env."
        )
    running = {name: _copy(value) for name, value in transform.get_extra_state().items()}
    if _is_blank(transform):  # Before the training env's first reset. Its own formula would divide by zero.
        return Stage(tuple(Affine(*pair, torch.zeros(()), torch.ones(()), True) for pair in pairs), running)
    frozen = transform.frozen_copy()
    for _ in frozen._loc.batch_size:  # Each row has its own moments, over equally many steps.
        frozen._loc, frozen._var = frozen._loc.mean(0), frozen._var.mean(0)
    loc, scale = frozen.loc, frozen.scale
    return Stage(tuple(Affine(key, target, _copy(loc[key]), _copy(scale[key]), True) for key, target in pairs), running)


def _refuse_hidden(env: Env, names: frozenset[str]) -> None:
    if hidden := sorted(hidden_names(env) & names):
        raise EvalError(
            f"The sub-envs apply {', '.join(hidden)}, where we can neither read nor set its statistics. Apply it to "
            "the whole batch, as in `TransformedEnv(ParallelEnv(n, make_env), transform)`."
        )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _under(tree: Any, key: Key) -> Any:
    for name in key:
        tree = tree.get(name, None) if isinstance(tree, Mapping) else None
    return tree


def _with(tree: Mapping[str, Any], key: Key, value: Any) -> dict[str, Any]:
    return {**tree, key[0]: _with(tree.get(key[0], {}), key[1:], value) if key[1:] else value}


def _dotted(key: Key) -> str:
    return ".".join(key)


def _misfit(expected: str, found: str) -> EvalError:
    return EvalError(
        f"The normalizer's statistics are for {expected}, but the env has {found}. Build it with the same factory as "
        "the training env."
    )
