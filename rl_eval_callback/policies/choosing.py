"""Find the call that works on the first observations: which method, with which arguments, given what."""

import copy
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies import parameters
from rl_eval_callback.policies.blocking import envs_blocked
from rl_eval_callback.policies.convention import Convention, ExplicitActor
from rl_eval_callback.policies.inputs import Inputs
from rl_eval_callback.policies.normalizing import probe_self_normalizing
from rl_eval_callback.policies.plan import UNREAD, Plan
from rl_eval_callback.policies.trials import Trials, agree
from rl_eval_callback.policies.ways import Way, not_callable
from rl_eval_callback.support import trees
from rl_eval_callback.support.libraries import integrations
from rl_eval_callback.support.placement import Placement, as_arrays
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.support.walking.structure import Structure

_SEEDS = range(1, 12)
_HISTORIES = range(1, 9)
_MOST_ROWS_TRIED = 4096


class Chosen(NamedTuple):
    """The trials of the call that was chosen."""

    trials: Trials
    rival: Convention | None = None
    """Another way to act that works too, and chooses other actions."""


def choose_way(trials: Trials) -> Chosen:
    """Try each way to act, and choose one. If none works, raise an `EvalError` with the most telling failures."""
    ways = trials.copy.ways(trials.plan.reader.deterministic)
    if ways[0].part:
        raise _explain_what_to_name(trials, ways)
    working: list[tuple[Way, Trials]] = []
    failures = []
    for way in ways:
        try:
            with envs_blocked(trials.copy, way.conventions[0].description) if way.guessed else nullcontext():
                chosen = _choose_call(trials, way)
            working.append((way, chosen))
        except EvalError as error:
            failures.append(error)
    if not working:
        raise _explain_failures(trials, ways, failures)
    return _choose_between(working) if len(working) > 1 else Chosen(working[0][1])


def _choose_between(working: list[tuple[Way, Trials]]) -> Chosen:
    """Choose among several ways that work.

    Where they agree, a method wins over `forward`, since untrained outputs agree easily. A method that samples loses.
    """
    steady = [trials for way, trials in working if not way.guessed or not _probe_sampling(trials)]
    first, *others = steady or [working[0][1]]
    for other in others:
        if not agree(first.first.actions.values, other.first.actions.values):
            return Chosen(first, other.plan.convention)
    # One that draws may explore now and then.
    return Chosen(next((each for each in (first, *others) if not each.plan.draws), first))


def _probe_sampling(trials: Trials) -> bool:
    answers = (trials.call_fresh(seed=seed).actions.values for seed in _SEEDS)
    return trials.plan.draws and not all(agree(trials.first.actions.values, each) for each in answers)


def _explain_what_to_name(trials: Trials, ways: list[Way]) -> EvalError:
    """Refuse a policy that cannot be called, and offer the parts of it that play when they are tried."""
    methods: list[str] = []
    networks: list[str] = []
    failures: dict[str, EvalError] = {}
    for way in ways:
        try:
            with envs_blocked(trials.copy, way.conventions[0].description):
                chosen = _choose_call(trials, way)
                if not (trials.plan.reader.deterministic and _probe_sampling(chosen)):
                    (methods if way.guessed else networks).append(way.part)
        except EvalError as error:
            failures[way.part] = error
    # If a method raises on our observations, it prepares others for the networks, and those alone would act wrongly.
    raised = [way.part for way in ways if way.guessed and way.part in failures and failures[way.part].__cause__]
    paths = list(dict.fromkeys(methods or raised or networks or [ways[0].part]))
    refusal = not_callable(trials.copy.agent.policy, paths)
    if paths[0] in methods + networks or paths[0] not in failures:
        return refusal
    return EvalError(f"{refusal} That alone is not enough: {failures[paths[0]]}")


def _explain_failures(trials: Trials, ways: list[Way], failures: list[EvalError]) -> EvalError:
    reader, message = trials.plan.reader, _said_once(reversed(failures))
    for way in () if reader.unbatched else ways:
        with suppress(EvalError), envs_blocked(trials.copy, ""):
            _choose_call(trials.revised(reader=replace(reader, rows=1, unbatched=True)), way)
            message += " It does work on one observation without a batch axis: pass `batched=False`."
            break
    error = EvalError(message)
    error.__cause__ = failures[-1].__cause__
    return error


def _said_once(failures: Iterable[EvalError]) -> str:
    """Join the failures' messages, leaving out those that end in the same advice as an earlier one."""
    by_advice: dict[str, str] = {}
    for message in map(str, failures):
        by_advice.setdefault(message.split(". ", 1)[-1], message)
    return " Also, ".join(by_advice.values())


def _choose_call(trials: Trials, way: Way) -> Trials:
    failures: list[Exception] = []
    for convention in way.conventions:
        for inputs in _inputs_to_try(trials, convention):
            try:
                chosen = _attempt(trials, convention, inputs)
            except Exception as error:
                failures.append(error)
                continue
            if not parameters.probe_misreading(chosen, failures):
                parameters.refuse_unreadable(chosen)
                return chosen
            break
    raise _explain_refusal(trials, way.conventions[0], failures)


def _attempt(trials: Trials, convention: Convention, inputs: Inputs) -> Trials:
    def given(inputs: Inputs) -> Trials:
        own = copy.copy(convention)
        own.inputs, own.action_space, own.batched = inputs, trials.plan.space, not trials.plan.reader.unbatched
        return trials.revised(convention=own, reading=UNREAD)

    def answered(inputs: Inputs) -> Trials:
        answer = (own := given(inputs)).first
        return own.revised(answer, reading=answer.reading, draws=answer.has_drawn)

    normalizer = trials.plan.normalizer
    if isinstance(normalizer, CalledNormalizer) and not probe_self_normalizing(given(inputs), normalizer):
        inputs = replace(inputs, normalizer=normalizer)
    chosen = answered(inputs)
    weights = next((each for module in chosen.first.trace.modules for each in _weights(module)), None)
    is_normalizers = isinstance(inputs.normalizer, CalledNormalizer) and weights in inputs.normalizer.structure
    # The policy may hold other networks, such as a critic in another float type.
    if isinstance(inputs.place, Placement) and weights is not None and not is_normalizers:
        place = replace(inputs.place, device=weights.device, dtype=weights.dtype)
        if place != inputs.place and inputs.place.device is not None:
            with suppress(Exception):
                return answered(replace(inputs, place=place))
    return chosen


def _inputs_to_try(trials: Trials, convention: Convention) -> Iterator[Inputs]:
    normalizer, observation = trials.plan.normalizer, trials.step.observation
    reader = trials.plan.reader
    statistics = None if isinstance(normalizer, CalledNormalizer) else normalizer
    keys = list(observation.keys()) if isinstance(observation, Mapping) else []
    group = next(filter(None, (each.actor_group(keys) for each in integrations())), None) if keys else None
    for place in [as_arrays] if convention.takes_arrays else _placements(trials.plan, convention, observation):
        for each in dict.fromkeys([None, group]):
            yield Inputs(statistics, each, None, place, reader.n_obs_steps, not reader.unbatched)


def _placements(plan: Plan, convention: Convention, observation: Tree) -> Iterator[Any]:
    """The placements to try. The first is a weight matrix's, since a scalar such as a temperature may be float64."""
    tensors = sorted(_float_tensors(plan.copy.structure), key=lambda tensor: tensor.ndim < 2)
    first = Placement.like(next(iter(tensors), None))
    yield first
    yield from (each for each in dict.fromkeys([*map(Placement.like, tensors), Placement()]) if each != first)
    if not isinstance(convention, ExplicitActor):
        if any(
            not trees.is_float(leaf) and leaf.ndim > 1 - plan.reader.unbatched for _, leaf in trees.leaves(observation)
        ):
            yield replace(first, floats_only=True)
        yield as_arrays


def _float_tensors(structure: Structure) -> Iterator[torch.Tensor]:
    for holder in structure.holders:
        tensor = holder.contents
        if isinstance(tensor, torch.Tensor) and holder.owner is not None and _holds_floats(tensor):
            yield tensor


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module.parameters(recurse=False) if each.ndim > 1 and _holds_floats(each)]


def _holds_floats(tensor: torch.Tensor) -> bool:
    """Whether the tensor has float values. A meta tensor has none: `functional_call` replaces it for each call."""
    return tensor.is_floating_point() and not tensor.is_meta


def _explain_refusal(trials: Trials, convention: Convention, failures: list[Exception]) -> EvalError:
    for failure in failures:
        if isinstance(failure, EvalError):
            return failure
    observation = trials.step.observation
    batch = trees.map_leaves(lambda leaf: leaf[None], observation) if trials.plan.reader.unbatched else observation
    advice = ""
    if isinstance(layer := _failing_module(failures[0]), nn.Linear):
        size = sum(int(np.prod(leaf.shape[1:])) for _, leaf in trees.leaves(batch))
        advice = f" The layer that failed takes {layer.in_features}."
        if layer.in_features != size:
            advice += " Give it what training gives it, through the same wrappers or in `policy`."
    elif not trials.plan.reader.n_obs_steps and _probe_history(trials, convention):
        advice = " It does work on a history of observations: say how many it takes in `n_obs_steps`."
    elif rows := _probe_batch_size(trials, convention):
        advice = (
            f" It does work on a batch of {rows}: pass `num_envs={rows}`. If it keeps a state for each row, also give "
            "it a `reset()` without arguments that blanks it."
        )
    elif not isinstance(observation, Mapping):
        advice = " If it takes something else, such as a dict, name a method in `policy` that makes that and calls it."
    if steps := trials.plan.reader.n_obs_steps:
        advice += f" With `n_obs_steps`, it was given {steps} of them for each row, on an axis of their own."
    if isinstance(observation, Mapping) and len(keys := list(observation.keys())) == 1:
        advice += f" It was given a dict. Name a method in `policy` that passes on `obs[{keys[0]!r}]`."
    elif isinstance(observation, Mapping):
        advice += " It was given a dict. Name a method in `policy` that takes from it what training takes."
    error = EvalError(
        f"{convention.description} failed on an observation of {trees.describe_sizes(batch)}.{advice} "
        f"({quote(failures[0])})"
    )
    error.__cause__ = failures[0]
    return error


def _failing_module(error: Exception) -> object:
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((each for each in reversed(owners) if issubclass(type(each), nn.Module)), None)


def _probe_history(trials: Trials, convention: Convention) -> bool:
    for steps in _HISTORIES:
        longer = trials.revised(reader=replace(trials.plan.reader, n_obs_steps=steps))
        with suppress(Exception):
            _attempt(longer, convention, next(_inputs_to_try(longer, convention)))
            return True
    return False


def _probe_batch_size(trials: Trials, convention: Convention) -> int | None:
    """Another batch size at which the call works. A state for each of training's envs ties a policy to their number."""
    states = (each for each in _float_tensors(trials.copy.structure) if not isinstance(each, nn.Parameter))
    sizes = {size for state in states for size in state.shape[:-1] if 0 < size <= _MOST_ROWS_TRIED}
    for rows in () if trials.plan.reader.unbatched else sorted(sizes):
        resized = Trials(replace(trials.plan, reader=replace(trials.plan.reader, rows=rows)), trials.of_rows(rows))
        with suppress(Exception):
            _attempt(resized, convention, next(_inputs_to_try(resized, convention)))
            return rows
    return None
