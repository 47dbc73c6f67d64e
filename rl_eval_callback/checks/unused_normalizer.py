"""Where there is no training env to listen to: does the module hold observation statistics that nothing applies?"""

import math
import re
from contextlib import suppress

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.envs.task import HeldMean
from rl_eval_callback.errors import Checks
from rl_eval_callback.foreign import is_a, is_library
from rl_eval_callback.isolation.holders import Holder
from rl_eval_callback.isolation.records import size_of
from rl_eval_callback.isolation.structure import Structure
from rl_eval_callback.normalizers.called import entry_point
from rl_eval_callback.policies.trials import Trials, follows

_MEAN = re.compile(r"\._?(running_|obs_)?mean$")
_NOT_FOR_OBSERVATIONS = re.compile(
    r"critic|value|reward|target|(^|[_.])(ret|return|adv|advantage|action|rnd|disc|amp)s?($|[_.])"
)


def held_means(structure: Structure) -> tuple[HeldMean, ...]:
    """The names only say which arrays to try."""
    found = []
    for holder in structure.holders:
        owner, path = holder.owner, holder.path.partition(".")[2]
        is_mean = isinstance(holder.contents, trees.ARRAYS) and _MEAN.search(holder.path) and holder.copies == 1
        if is_mean and not _NOT_FOR_OBSERVATIONS.search(path) and (size_of(holder.contents) or 0) > 1:
            if is_a(owner, "LightningModule") or (
                is_library(type(owner).__module__) and not is_a(owner, "RunningMeanStd")
            ):
                continue
            applies = False
            with suppress(Exception):
                applies = bool(entry_point(owner))
            arrays = holder.contents, *_cached_copies(holder, structure)
            found += [HeldMean(path.rpartition(".")[0], array, applies) for array in arrays]
    return tuple(found)


def _cached_copies(mean: Holder, structure: Structure) -> list[trees.Array]:
    """Its owner may apply a copy in another type or on another device. A blank mean equals too much to tell."""
    values = trees.flat_values(mean.contents)
    siblings = (each.contents for each in structure.holders if each.owner is mean.owner and each is not mean)
    alike = (each for each in siblings if isinstance(each, trees.ARRAYS) and size_of(each) == values.size)
    return [each for each in alike if values.any() and np.allclose(trees.flat_values(each), values, 1e-5, 0)]


def check_unused_normalizer(trials: Trials, checks: Checks) -> None:
    pipeline = trials.pipeline
    means = pipeline.subject.training.means if checks.wants("unused_normalizer") else ()
    shapes = [leaf.shape[not pipeline.reader.unbatched :] for _, leaf in trees.leaves(trials.step.observation)]
    fitting = [each for each in means if size_of(each.array) == sum(map(math.prod, shapes))]
    trials.journal.rewind()
    # Each call is a fresh one, since the first may cache a copy of the mean.
    if fitting and not any(follows(lambda: trials.fresh().evidence(), each.array) for each in fitting):
        path = fitting[0].path
        advice = f"Pass `normalizer={path!r}`" + " once that has a `normalize(obs)` method" * (not fitting[0].applies)
        checks.fail(
            "unused_normalizer",
            f"The module's {path!r} looks like an observation normalizer, but the policy does not use it. {advice}.",
        )
