"""An evaluation's sample of the policy's answers and the opening of its first episode, as a checkpoint holds them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_eval_callback.checkpoints.data.decoding import Decoder
from rl_eval_callback.checkpoints.data.encoding import Encoder
from rl_eval_callback.checkpoints.data.measuring import NotData, measure
from rl_eval_callback.policies.action_spaces import Space
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.trying import Stage
from rl_eval_callback.rollout.checkpoint_sample import Answers, Opening, Questions, Sample


def written(sample: Sample | None) -> Any:
    """The sample in its stored form; None if its observations or its action space are no data."""
    if sample is None:
        return None
    stage = sample.stage
    with suppress(NotData):
        parts = {
            "reader": asdict(stage.reader),
            "space": _described(stage.space),
            "is_normalized": stage.is_normalized,
            "questions": list(sample.questions),
            "answers": list(sample.answers),
        }
        measure(parts)
        return Encoder()(parts)
    return None


def read(stored: Any) -> Sample:
    parts = Decoder()(stored)
    stage = Stage(replace(Reader(1, True), **parts["reader"]), _built(parts["space"]), parts["is_normalized"])
    return Sample(stage, Questions(*parts["questions"]), Answers(*parts["answers"]))


def written_opening(opening: Opening | None) -> dict[str, Any] | None:
    return None if opening is None else opening._asdict()


def read_opening(stored: Mapping[str, Any] | None) -> Opening | None:
    return None if stored is None else Opening(**stored)


def _described(space: Space) -> Any:
    if space is None:
        return None
    if isinstance(space, spaces.Dict):
        return "Dict", {key: _described(each) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return "Tuple", [_described(each) for each in space]
    if isinstance(space, spaces.Box):
        return "Box", {"low": space.low, "high": space.high, "dtype": space.dtype.name}
    if isinstance(space, spaces.Discrete):
        return "Discrete", {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", {"nvec": space.nvec, "start": space.start, "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", {"n": list(space.shape)}
    raise NotData


def _built(description: Any) -> Space:
    if description is None:
        return None
    kind, parts = description
    if kind == "Dict":
        return spaces.Dict([(key, _built(each)) for key, each in parts.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(_built, parts))
    simple = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {cls.__name__: cls for cls in simple}[kind](**parts)
