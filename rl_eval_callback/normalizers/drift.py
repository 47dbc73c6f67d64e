"""A last guard against wrappers that normalize in a way that we do not recognise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rl_eval_callback import trees
from rl_eval_callback.envs.layers import layers, members
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import attributes_of


@contextmanager
def steady_means(env: Any) -> Iterator[None]:
    """Refuses an env in whose wrappers a mean of the observation's shape has moved."""
    before = _means(env)
    yield
    after = _means(env) if before else {}
    for name in before.keys() & after.keys():
        if not trees.same_leaf(before[name], after[name]):
            raise EvalError(
                f"The evaluation env updates `{name}` as it plays, so the policy does not see training's statistics. "
                "Keep them in the wrapper's `obs_rms`, as Gymnasium's NormalizeObservation does, and name the "
                "training env in `normalizer`."
            )


def _means(env: Any) -> dict[str, Any]:
    found = {}
    for wrapper in (layer for each in (env, *members(env)[:1]) for layer in layers(each)[:-1]):
        for name, value in vars(wrapper).items():
            mean = value if "mean" in name else attributes_of(value).get("mean")
            if isinstance(mean, trees.ARRAYS) and mean.ndim and not any(word in name for word in ("ret", "rew")):
                space = getattr(wrapper, "single_observation_space", None) or wrapper.observation_space
                if tuple(mean.shape) == space.shape:
                    found[f"{type(wrapper).__name__}.{name}"] = trees.copy_leaf(mean)
    return found
