"""Does the evaluation env normalize observations by statistics other than training's?"""

import copy
import re
from contextlib import ExitStack, suppress
from itertools import cycle, pairwise

import gymnasium as gym
import numpy as np

from rl_eval_callback.envs.layers import layers, sub_envs
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import Finding
from rl_eval_callback.normalizers import learns_its_own
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_library_class, patched


def known_normalizers(env: Env, normalizer: Normalizer | None, is_installed: bool) -> Finding | None:
    """Check the library normalizers in the env. `is_installed` is whether one of them applies training's statistics."""
    if not is_installed and learns_its_own(env):
        twice = ", and `normalizer` would normalize them again. Leave that wrapper out, or" if normalizer else ". So"
        return _finding(
            f"The evaluation env normalizes observations with blank statistics of its own{twice} name the training "
            "env in `normalizer`, as in `normalizer='envs'`."
        )
    if not is_installed and normalizer is not None and normalizer.followed_by:
        return _finding(
            f"The training env applies {', '.join(normalizer.followed_by)} as or after it normalizes, and the "
            "evaluation env has no normalizer in that place. Pass the factory that builds the training env."
        )
    return None


def normalized_twice(env: Env, normalizer: Normalizer | None) -> Finding | None:
    if normalizer is None or (wrapper := normalizer.probe_caller(env)) is None:
        return None
    return _finding(
        f"The evaluation env's {type(wrapper).__name__} and `normalizer` would both normalize, since that wrapper "
        f"calls {normalizer.description} too. Leave one of them out."
    )


def _finding(message: str) -> Finding:
    return Finding("env_statistics", message, always_refuses=True)


def learning_wrapper(env: Env, source: EnvSource) -> Finding | None:
    """Find a wrapper of the user's own that updates statistics as it plays."""
    for chain in (layers(each) for each in (env, *sub_envs(env)[:1])):
        for wrapper, inner in pairwise(chain):
            name = None
            if not has_library_class(wrapper):
                with suppress(Exception):  # It need not bear an env that we made up.
                    name = _learned_from_observations(wrapper, inner, source)
            if name is not None:
                return Finding(
                    "env_statistics",
                    f"The evaluation env updates `{name}` as it plays, so the policy does not see training's "
                    "statistics. Keep them in the wrapper's `obs_rms`, as Gymnasium's NormalizeObservation does, and "
                    "name the training env in `normalizer`.",
                )
    return None


def _learned_from_observations(wrapper: Env, inner: Env, source: EnvSource) -> str | None:
    """The name of an array that the wrapper learns from observations, if there is one.

    The wrapper is fed one start twice, with other observations in between, and is put back afterwards.
    """
    if all(isinstance(each, int | float | str | gym.Space | gym.Env | None) for each in vars(wrapper).values()):
        return None
    # These import torch.
    from rl_eval_callback.policies.journal import Journal
    from rl_eval_callback.support.walking.structure import Structure

    structure = Structure({type(wrapper).__name__: vars(wrapper)}, through_code=False)
    if not any(array.ndim and trees.is_float(array) for array in structure.arrays()):
        return None
    space, journal = copy.deepcopy(inner.observation_space), Journal(structure.holders)
    space.seed(0)
    start, action = space.sample(), copy.deepcopy(wrapper.action_space).sample()
    others = [space.sample() for _ in range(3)]
    fed = np.concatenate([trees.flat_values(each) for each in (start, *others)])
    rows = getattr(wrapper, "num_envs", ())
    nothing: tuple[object, ...] = np.zeros(rows)[()], np.zeros(rows, bool)[()], np.zeros(rows, bool)[()], {}

    feed, cls = cycle(others), type(wrapper)  # Through the class, since the evaluation listens on the instance.

    def restart() -> int:
        return trees.digest(cls.reset(wrapper, seed=0, **source.reset_arguments(0))[0])

    with ExitStack() as stack:
        stack.callback(lambda: journal.rewind(journal.changes()))
        stack.enter_context(patched(inner, "reset", lambda **_: (trees.copied(start), {})))
        stack.enter_context(patched(inner, "step", lambda _: (trees.copied(next(feed)), *nothing)))
        first = restart()
        for _ in range(3):
            cls.step(wrapper, action)
        if restart() == first:
            return None
        changes = journal.changes()
        size = trees.flat_values(start).size // int(np.prod(rows))
        arrays = {place: trees.flat_values(place.read()) for place in changes if isinstance(place.read(), trees.ARRAYS)}
        journal.rewind(changes)
        learned = [place for place, values in arrays.items() if values.size == size and not np.isin(values, fed).all()]
        if not learned or restart() != first:
            return None
    return re.sub(r"\['(\w+)'\].*", r".\1", learned[0].name)
