"""Can each row of this policy be given its own noise? It is tried on two batches of different sizes."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.policies.noise.draws import Unserved
from rl_eval_callback.policies.noise.serving import EpisodeNoise, Layout
from rl_eval_callback.policies.plan import row_of
from rl_eval_callback.policies.trials import Answer, Trials, agree

_ROWS = 11
"""A prime that is seldom the size of anything else."""
_ROWS_AGAIN = [9, 2, 6]
_STEPS_WITH_MEMORY = 2


class _Guessing(EpisodeNoise):
    """Takes an axis for the rows' if its size fits, and notes each guess."""

    def __init__(self) -> None:
        self.layouts: list[Layout] = []
        super().__init__(self.layouts)

    def layout_of(self, shape: tuple[int, ...], rows: int) -> Layout:
        if not (axes := [axis for axis, size in enumerate(shape) if size and size % rows == 0]):
            raise Unserved
        axis = min(axes, key=shape.__getitem__)
        self.layouts.append(Layout((*shape[:axis], shape[axis] // rows, *shape[axis + 1 :]), axis))
        return self.layouts[-1]


def probe_episode_noise(trials: Trials) -> EpisodeNoise | None:
    """None if some draw has no row axis or comes from elsewhere. Torch's functions must have been `replaced`."""
    if not trials.plan.draws:
        return EpisodeNoise(None if trials.plan.reader.unbatched else [])
    with suppress(Exception):  # It may be tied to the batch's size.
        if trials.plan.reader.unbatched:
            _call_with(trials, noise := EpisodeNoise(None), replace(trials.step, seed=np.int64(0)))
            return noise
        noise, step, before = guess_noise(trials)
        after = _call_with(trials, noise, row_of(step, _ROWS_AGAIN))
        pairs = ((before.actions_and_scores(row), after.actions_and_scores(at)) for at, row in enumerate(_ROWS_AGAIN))
        return noise if all(agree(*pair, _tolerance(before)) for pair in pairs) else None
    return None


def guess_noise(trials: Trials) -> tuple[EpisodeNoise, Step, Answer]:
    """Guess each draw's row axis in one call. Gives the noise that follows, and that call's step and answer."""
    rows = [row % len(trials.step.time) for row in range(_ROWS)]
    step, guessing = replace(row_of(trials.step, rows), seed=np.arange(_ROWS)), _Guessing()
    answer = _call_with(trials, guessing, step)
    return EpisodeNoise(guessing.layouts), step, answer


def _call_with(trials: Trials, noise: EpisodeNoise, step: Step) -> Answer:
    """Raises `Unserved` if a generator has moved."""
    trials = trials.revised(noise=noise)
    trials.journal.rewind()
    for time in range(_STEPS_WITH_MEMORY if trials.plan.remembers else 1):
        with noise:
            answer = trials.call(replace(step, time=step.time + time), reset=time == 0)
        if answer.has_drawn:
            raise Unserved
    return answer


def _tolerance(answer: Answer) -> float:
    """Other noise moves an answer by far more than a batch's size does through rounding."""
    return 3e-2 if answer.is_coarse else 1e-3
