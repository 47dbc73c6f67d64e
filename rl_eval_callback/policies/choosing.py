"""For one way to act, find the call that works on the first observations."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies import parameters, resetting
from rl_eval_callback.policies.convention import Convention, ExplicitActor
from rl_eval_callback.policies.inputs import Inputs
from rl_eval_callback.policies.normalizing import normalizes_itself
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.trials import Answer, Trials
from rl_eval_callback.policies.ways import Way
from rl_eval_callback.support import trees
from rl_eval_callback.support.libraries import integrations
from rl_eval_callback.support.placement import Placement, as_arrays
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.support.walking.structure import Structure


@dataclass
class Chosen:
    convention: Convention
    resets: list[Any]
    answer: Answer
    draws: bool

    def use(self, trials: Trials) -> None:
        pipeline = trials.pipeline
        pipeline.convention, pipeline.resets, pipeline.reading = self.convention, self.resets, self.answer.reading
        trials.first = self.answer


def choose(trials: Trials, way: Way) -> Chosen:
    """Raises the most telling of the failures if no call works."""
    failures: list[Exception] = []
    for convention in way.conventions:
        for inputs in _inputs_to_try(trials, convention):
            try:
                chosen = _attempt(trials, convention, inputs)
            except Exception as error:
                failures.append(error)
                continue
            chosen.use(trials)
            if not parameters.is_misread(trials, failures):
                return chosen
            break
    raise _refusal(trials, way.conventions[0], failures)


def _attempt(trials: Trials, convention: Convention, inputs: Inputs) -> Chosen:
    pipeline = trials.pipeline
    convention.inputs, convention.action_space = inputs, pipeline.space
    convention.batched = not pipeline.reader.unbatched
    pipeline.convention, pipeline.resets = convention, []
    vars(pipeline).pop("reading", None)
    if isinstance(pipeline.normalizer, CalledNormalizer) and not normalizes_itself(trials, pipeline.normalizer):
        inputs.normalizer = pipeline.normalizer
    answer = _first_answer(trials)
    weights = next((each for module, _ in answer.trace.calls for each in _weights(module)), None)
    # The policy may hold other networks, such as a critic in another float type.
    if isinstance(inputs.place, Placement) and weights is not None and not _is_among(weights, inputs.normalizer):
        place = replace(inputs.place, device=weights.device, dtype=weights.dtype)
        if place != inputs.place and inputs.place.device is not None:
            before, inputs.place = inputs.place, place
            try:
                answer = trials.fresh()
            except Exception:
                inputs.place = before
                answer = trials.fresh()
    return Chosen(convention, pipeline.resets, answer, trials.has_drawn())


def _first_answer(trials: Trials) -> Answer:
    """With `reset()` before it, if the call needs one or leaves something that it blanks."""
    pipeline, agent = trials.pipeline, trials.pipeline.agent
    if isinstance(pipeline.convention, ExplicitActor):
        return trials.fresh()
    if resetting.use_resets(trials, trials.known_to_remember()):
        return trials.fresh()
    try:
        answer = trials.fresh()
    except Exception as error:
        owners = resetting.owners_with_reset(agent, trials.journal.changes(), error)
        trials.journal.rewind()
        if not resetting.use_resets(trials, owners):
            raise
        with suppress(Exception):
            return trials.fresh()
        raise
    changes = [place for place in answer.changes if not _is_among(place.owner, pipeline.normalizer, agent.owner)]
    if not changes or not resetting.has_reset(agent.owner):
        return answer
    if resetting.blanks(trials, agent.owner, changes):
        pipeline.resets = [resetting.Reset(agent.owner, agent)]
    return trials.fresh()


def _is_among(value: object, normalizer: object, policy: object = None) -> bool:
    """Whether it is part of a normalizer that does not also hold the policy."""
    if not isinstance(normalizer, CalledNormalizer):
        return False
    return value in normalizer.structure and (policy is None or policy not in normalizer.structure)


def _inputs_to_try(trials: Trials, convention: Convention) -> Iterator[Inputs]:
    normalizer, observation = trials.pipeline.normalizer, trials.step.observation
    reader = trials.pipeline.reader
    statistics = None if isinstance(normalizer, CalledNormalizer) else normalizer
    keys = list(observation.keys()) if isinstance(observation, Mapping) else []
    group = next(filter(None, (each.actor_group(keys) for each in integrations())), None) if keys else None
    for place in [as_arrays] if convention.takes_arrays else _placements(trials.pipeline, observation):
        for each in dict.fromkeys([None, group]):
            yield Inputs(statistics, each, None, place, reader.n_obs_steps, not reader.unbatched)


def _placements(pipeline: Pipeline, observation: Tree) -> Iterator[Any]:
    """The likeliest is that of the first weight matrix, since a lone scalar such as a temperature may be float64."""
    tensors = sorted(_float_tensors(pipeline.agent.structure), key=lambda tensor: tensor.ndim < 2)
    first = Placement.like(next(iter(tensors), None))
    yield first
    yield from (each for each in dict.fromkeys([*map(Placement.like, tensors), Placement()]) if each != first)
    if not isinstance(pipeline.convention, ExplicitActor):
        if any(
            not trees.is_float(leaf) and leaf.ndim > 1 - pipeline.reader.unbatched
            for _, leaf in trees.leaves(observation)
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
    """A meta tensor holds nothing: `functional_call` replaces it for each call."""
    return tensor.is_floating_point() and not tensor.is_meta


def _refusal(trials: Trials, convention: Convention, failures: list[Exception]) -> EvalError:
    for failure in failures:
        if isinstance(failure, EvalError):
            return failure
    observation = trials.step.observation
    batch = trees.map_leaves(lambda leaf: leaf[None], observation) if trials.pipeline.reader.unbatched else observation
    layers = (each for each in trials.pipeline.agent.structure.modules if isinstance(each, nn.Linear | nn.Conv2d))
    advice = ""
    if isinstance(first := next(layers, None), nn.Linear):
        size = sum(int(np.prod(leaf.shape[1:])) for _, leaf in trees.leaves(batch))
        advice = f" Its first layer takes {first.in_features}."
        if first.in_features != size:
            advice += " Give it what training gives it, through the same wrappers or in `policy`."
    if steps := trials.pipeline.reader.n_obs_steps:
        advice += f" With `n_obs_steps`, it was given {steps} of them for each row, on an axis of their own."
    if isinstance(observation, Mapping):
        advice += f" It was given a dict; to pick from it, write `lambda obs: actor(obs[{next(iter(observation))!r}])`."
    error = EvalError(
        f"{convention.description} failed on an observation of {trees.describe_sizes(batch)}.{advice} "
        f"({quote(failures[0])})"
    )
    error.__cause__ = failures[0]
    return error
