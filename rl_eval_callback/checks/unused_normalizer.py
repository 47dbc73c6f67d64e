"""Where there is no training env to listen to: are there statistics that training has and nothing here applies?

Names only say which arrays to try. Whether the policy applies one is settled by changing it.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
from torch import nn

from rl_eval_callback.envs.task import HeldMean, Task
from rl_eval_callback.errors import Finding
from rl_eval_callback.normalizers.called import entry_point
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.policies.tracing import hearing_modules
from rl_eval_callback.policies.trials import Trials, agree, follows
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import has_library_class, is_a
from rl_eval_callback.support.trees import Array
from rl_eval_callback.support.walking.code import names_in
from rl_eval_callback.support.walking.holders import Holder
from rl_eval_callback.support.walking.structure import Structure

_IN_A_NORMALIZER = re.compile(r"\._?(running_|obs_)?mean$")
_LOOSE = re.compile(r"\._?(obs|observations?|states?|inputs?|act|actions?)_mean$")
_NOT_FOR_OBSERVATIONS = re.compile(
    r"critic|value|reward|target|(^|[_.])(ret|return|adv|advantage|action|rnd|disc|amp)s?($|[_.])"
)


def held_means(module: Structure, data: Structure) -> list[HeldMean]:
    return [*_in_normalizers(module), *_loose(module), *_loose(data)]


def _is_copy(array: Array, mean: Array) -> bool:
    """Perhaps in another type or on another device. A blank mean equals too much to tell."""
    if size_of(array) != size_of(mean):
        return False
    values = trees.flat_values(mean)
    return bool(values.any()) and np.allclose(trees.flat_values(array), values, 1e-5, 0)


def unused_normalizer(trials: Trials, task: Task) -> Finding | None:
    """`task` is the evaluation env's."""
    plan = trials.plan
    if not (means := trials.copy.agent.training.means):
        return None
    shapes = [leaf.shape[not plan.reader.unbatched :] for _, leaf in trees.leaves(trials.step.observation)]
    sizes = {False: sum(map(math.prod, shapes)), True: math.prod(getattr(plan.space, "shape", None) or (0,))}
    trials.journal.rewind()
    for of_actions, size in sizes.items():
        fitting = [each for each in means if each.of_actions == of_actions and size_of(each.array) == size]
        if any(each.is_loose for each in fitting) and _is_processed(trials, task, of_actions):
            fitting = [each for each in fitting if not each.is_loose]
        if fitting and not any(_is_applied(trials, each) for each in fitting):
            kind = "the mean of training's actions" if of_actions else "an observation normalizer"
            return Finding(
                "unused_normalizer",
                f"{fitting[0].path} looks like {kind}, but the policy does not use it. {fitting[0].advice}.",
            )
    return None


def _is_applied(trials: Trials, held: HeldMean) -> bool:
    copy = trials.copy
    mean, arrays = copy.counterpart(held.array), [each for part in copy.structures.values() for each in part.arrays()]
    candidates = [array for array in arrays if array is mean or _is_copy(array, mean)]
    # One that is still the user's own is not ours to change, so code that names it is believed.
    if any(map(copy.is_live, candidates)) or (mean is held.array and copy.is_named(held.name)):
        return True
    # Each call is a fresh one, since the first may cache a copy of the mean.
    return any(follows(copy, lambda: trials.fresh().actions_and_scores(), array) for array in candidates)


def _is_processed(trials: Trials, task: Task, of_actions: bool) -> bool:
    """Whether anything but a layer comes between the env's observation and the network, or that and its action."""
    if any(each.likely and each.observes != of_actions for each in task.wrappers):
        return True
    observed = trees.flat_values(trials.step.observation)
    gets_it: list[bool] = []
    latest: list[Any] = []

    def note(module: nn.Module, given: tuple[Any, ...]) -> None:
        latest[:] = module, given
        if list(module.parameters(recurse=False)) and not any(gets_it):
            gets_it.append(_is_among(observed, trees.flat_values(given)))

    with hearing_modules(note):
        actions = trees.flat_values(trials.fresh().actions.floats)
    if not gets_it:
        return not _is_among(actions, observed)
    if not of_actions:
        return not any(gets_it)
    try:
        module, given = latest
        return not _is_among(actions, trees.flat_values(module(*given)))
    except Exception:  # It was given keywords too.
        return True
    finally:
        trials.journal.note_changes()


def _is_among(values: Array, others: Array) -> bool:
    return bool(np.isin(values.astype(np.float32), others.astype(np.float32)).all())


def _in_normalizers(module: Structure) -> Iterator[HeldMean]:
    for holder in _arrays_named(module, _IN_A_NORMALIZER):
        owner, path = holder.owner, holder.path.partition(".")[2]
        is_a_layer = has_library_class(owner) and not is_a(owner, "RunningMeanStd")
        if is_a_layer or is_a(owner, "LightningModule") or _NOT_FOR_OBSERVATIONS.search(path):
            continue
        name = path.rpartition(".")[0]
        advice = f"Pass `normalizer={name!r}` once that has a `normalize(obs)` method"
        with suppress(Exception):
            entry_point(owner)
            advice = f"Pass `normalizer={name!r}`"
        if (size_of(holder.contents) or 0) > 1:
            yield HeldMean(f"The module's {name!r}", path.rpartition(".")[2], holder.contents, advice)


def _loose(structure: Structure) -> Iterator[HeldMean]:
    """As in `obs_mean` beside `obs_std`, on the module or with its data."""
    held = {holder.path: holder.contents for holder in structure.holders}
    for holder in _arrays_named(structure, _LOOSE):
        around, _, name = holder.path.rpartition(".")
        deviation = name.removesuffix("mean") + "std"
        if f"{around}.{deviation}" not in held or _NOT_FOR_OBSERVATIONS.search(around):
            continue
        is_of_a_network = is_a(holder.owner, "Module") and not is_a(holder.owner, "LightningModule")
        is_blank = not holder.contents.any() and (trees.flat_values(held[f"{around}.{deviation}"]) == 1).all()
        if is_of_a_network or is_blank or _serves_raw_data(holder.owner, name, holder.contents):
            continue
        is_of_module = around.startswith("module")
        whose = "The module's" if is_of_module and "._trainer." not in around else "The training data's"
        holder_name = around.replace("._trainer.", ".trainer.") if is_of_module else "dataset"
        mean, std = f"{holder_name}.{name}", f"{holder_name}.{deviation}"
        if of_actions := "act" in name:
            advice = f"`policy=lambda module: lambda obs: module.actor(obs) * {std} + {mean}`"
        else:
            advice = f"`normalizer=lambda module: lambda obs: (obs - {mean}) / {std}`"
        advice = f"Write out what training does, as in {advice}"
        yield HeldMean(f"{whose} {name!r}", name, holder.contents, advice, of_actions, is_loose=True)


def _serves_raw_data(dataset: object, name: str, mean: Array) -> bool:
    """Whether it has only computed the mean: it still holds the raw data, and no later method names the mean.

    It is not asked for an item, since that could move its own generator.
    """
    members = (member for base in type(dataset).__mro__ for member in vars(base).items())
    methods = (each for key, each in members if isinstance(each, FunctionType) and key != "__init__")
    if is_a(dataset, "Module") or any(name in names_in(method.__code__) for method in methods):
        return False
    held = (each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, trees.ARRAYS))
    data = (each for each in held if each.ndim > 1 and trees.is_float(each) and each.shape[-1] == size_of(mean))
    return any(agree(each.reshape(-1, each.shape[-1]).mean(0), mean, 1e-3) for each in data)


def _arrays_named(structure: Structure, name: re.Pattern[str]) -> Iterator[Holder]:
    for holder in structure.holders:
        is_named = isinstance(holder.contents, trees.ARRAYS) and holder.copies == 1 and name.search(holder.path)
        if is_named and size_of(holder.contents) and trees.is_float(holder.contents):
            yield holder
