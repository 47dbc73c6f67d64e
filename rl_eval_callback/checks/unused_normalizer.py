"""Does training have statistics that the evaluation never applies? This is asked where training steps no env.

Names only say which arrays to try. Whether the policy applies one is settled by changing it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from torch import nn

from rl_eval_callback.envs.task import HeldMean, Task
from rl_eval_callback.errors import Finding
from rl_eval_callback.normalizers.called import entry_point
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.policies.tracing import hearing_modules
from rl_eval_callback.policies.trials import Trials, agree, probe_dependence
from rl_eval_callback.support import trees
from rl_eval_callback.support.calls import hearing_calls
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


_CENTRES_AND_SPREADS = (("mean", "std"), ("min", "max"), ("q01", "q99"), ("q10", "q90"))


class InProcessor(HeldMean):
    """An entry of a table such as `stats[key]["mean"]`. Its `name` is the key."""


def held_means(module: Structure, data: Structure) -> list[HeldMean]:
    """Find the arrays that may be training's means, in the module and with its data."""
    return [*_in_normalizers(module), *_in_processors(module), *_loose(module), *_loose(data)]


def _is_copy(array: Array, mean: Array) -> bool:
    """Whether the array equals the mean, perhaps in another type or on another device.

    A mean of zeros equals nothing.
    """
    if size_of(array) != size_of(mean):
        return False
    values = trees.flat_values(mean)
    return bool(values.any()) and np.allclose(trees.flat_values(array), values, 1e-5, 0)


def unused_normalizer(trials: Trials, task: Task, means: Sequence[HeldMean]) -> Finding | None:
    """Find a mean that fits the observations or the actions, and is not applied. `task` is the evaluation env's."""
    plan = trials.plan
    if not means:
        return None
    shapes = [leaf.shape[not plan.reader.unbatched :] for _, leaf in trees.leaves(trials.step.observation)]
    sizes = {False: sum(map(math.prod, shapes)), True: math.prod(getattr(plan.space, "shape", None) or (0,))}
    trials.journal.rewind()
    for of_actions, size in sizes.items():
        side = [each for each in means if each.of_actions == of_actions]
        fitting = [each for each in side if size_of(each.array) == size and not isinstance(each, InProcessor)]
        tabled = [each for each in side if isinstance(each, InProcessor)]
        tabled = [each for each in tabled if size_of(each.array) == size or _fits_a_part(each, shapes)]
        if tabled and not _calls_a_processor(trials, of_actions):
            fitting += tabled
        if any(each.is_loose for each in fitting) and _is_processed(trials, task, of_actions):
            fitting = [each for each in fitting if not each.is_loose]
        if fitting and not any(_is_applied(trials, each, means) for each in fitting):
            return Finding("unused_normalizer", _refusal(fitting[0]))
    return None


def _refusal(held: HeldMean) -> str:
    if isinstance(held, InProcessor):
        return f"The policy does not apply the statistics of {held.name!r} in {held.path}. {held.advice}."
    kind = "the mean of training's actions" if held.of_actions else "an observation normalizer"
    return f"{held.path} looks like {kind}, but the policy does not use it. {held.advice}."


def _fits_a_part(held: HeldMean, shapes: list[tuple[int, ...]]) -> bool:
    """Whether the mean has the size of one entry of the observation, of its latest step, or of an image's channels."""
    sizes = {size for shape in shapes for size in (math.prod(shape), math.prod(shape[1:]), *shape[-3:])}
    return not held.of_actions and size_of(held.array) in sizes


def _calls_a_processor(trials: Trials, of_actions: bool) -> bool:
    """Whether the policy calls a processor before its first layer or, for actions, after its last.

    That is enough, since a processor may be set to leave some values as they are.
    """
    are_processors: list[bool] = []

    def on_call(frame: FrameType) -> None:
        is_entry = frame.f_code.co_name in ("__call__", "forward")
        if is_entry and any(_statistics_in(frame.f_locals.get("self"))):
            are_processors.append(True)

    def on_module(module: nn.Module, given: object) -> None:
        are_processors.extend(False for _ in module.parameters(recurse=False))

    with hearing_calls(on_call), hearing_modules(on_module):
        trials.call_fresh()
    return any(are_processors[-1:] if of_actions else are_processors[:1])


def _is_applied(trials: Trials, held: HeldMean, means: Sequence[HeldMean]) -> bool:
    copy = trials.copy
    mean, arrays = copy.counterpart(held.array), [each for part in copy.structures.values() for each in part.arrays()]
    # A position and the action that aims at it may have the same statistics.
    tabled = (each for each in means if isinstance(each, InProcessor))
    opposite = {id(copy.counterpart(each.array)) for each in tabled if each.of_actions != held.of_actions}
    candidates = [array for array in arrays if array is mean or (id(array) not in opposite and _is_copy(array, mean))]
    # One that is still the user's own is not ours to change, so code that names it is believed.
    is_named = not isinstance(held, InProcessor) and copy.is_named(held.name)
    if any(map(copy.is_live, candidates)) or (mean is held.array and is_named):
        return True
    # Each call is a fresh one, since the first may cache a copy of the mean.
    return any(probe_dependence(copy, lambda: trials.call_fresh().actions_and_scores(), array) for array in candidates)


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
        actions = trees.flat_values(trials.call_fresh().actions.floats)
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


def _in_processors(module: Structure) -> Iterator[HeldMean]:
    """The means in callables that hold a table of statistics by key, as LeRobot's processors do."""
    found = [
        (re.split(r"[.\[]", path)[1], key, array)
        for path, holder in module.objects
        if "." in path and "._trainer" not in path and callable(holder) and not _NOT_FOR_OBSERVATIONS.search(path)
        for key, array in _statistics_in(holder)
    ]
    advice = (
        "Write a method of the module that takes the env's observation through the preprocessor, the network and the "
        "postprocessor, and name it in `policy`"
    )
    for _, key, array in found:
        names = " and ".join(dict.fromkeys(repr(name) for name, other, _ in found if other == key))
        of_actions = bool(re.match(r"act(ions?)?($|[_.])", key))
        if of_actions or not _NOT_FOR_OBSERVATIONS.search(key):
            yield InProcessor(f"the module's {names}", key, array, advice, of_actions)


def _statistics_in(holder: object) -> Iterator[tuple[str, Array]]:
    """Each key of the holder's tables, with each array that may be subtracted from that key's values."""
    tables = [each for each in getattr(holder, "__dict__", {}).values() if isinstance(each, dict)]
    for key, entry in (item for table in tables for item in table.items()):
        for centre, spread in _CENTRES_AND_SPREADS if isinstance(key, str) and isinstance(entry, dict) else ():
            array = entry.get(centre)
            if isinstance(array, trees.ARRAYS) and trees.is_float(array) and spread in entry:
                is_one = (trees.flat_values(entry[spread]) == 1).all()
                if not (is_one and (array == (0 if centre == "mean" else -1)).all()):  # That would change nothing.
                    yield key, array


def _loose(structure: Structure) -> Iterator[HeldMean]:
    """The means that are plain attributes, as `obs_mean` beside `obs_std`, of the module or of its data."""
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
        is_in_trainer = "._trainer." in around
        whose = "The module's" if is_of_module and not is_in_trainer else "The training data's"
        holder_name = "self" + around.removeprefix("module").replace("._trainer.", ".trainer.")
        mean, std = f"{holder_name}.{name}", f"{holder_name}.{deviation}"
        if of_actions := "act" in name:
            advice = "Write a method of the module that acts, and then undoes that scaling, and name it in `policy`"
        elif is_in_trainer:  # A module that is opened from a checkpoint has no Trainer to read them from.
            copying = f"def on_fit_start(self): self.{name}, self.{deviation} = {mean}, {std}"
            method = f"def normalize(self, obs): return (obs - self.{name}) / self.{deviation}"
            advice = f"Give the module methods like `{copying}` and `{method}`, and pass `normalizer='normalize'`"
        elif is_of_module:
            method = f"def normalize(self, obs): return (obs - {mean}) / {std}"
            advice = f"Give the module a method like `{method}`, and pass `normalizer='normalize'`"
        else:
            advice = "Give the module a method that normalizes as the data does, and name it in `normalizer`"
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
