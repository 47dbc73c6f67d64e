"""When an evaluation is due, and what to say about a schedule that serves badly."""

import math
import time
from dataclasses import dataclass

from rl_eval_callback.errors import counted
from rl_eval_callback.lightning.config import Config

BATCHES_BEFORE_STUCK = 1000
_WORTH_SAYING_S = 1.0


@dataclass
class Schedule:
    """An evaluation is due whenever the position, in steps or epochs, has crossed a multiple of the interval."""

    interval: int
    unit: str
    mark: int | None = None
    """The position of the last evaluation; None before the first."""

    @classmethod
    def of(cls, config: Config, mark: int | None = None) -> "Schedule":
        if config.during_validation:
            return cls(1, "validations", mark)
        if config.every_n_epochs:
            return cls(config.every_n_epochs, "epochs", mark)
        return cls(config.every_n_steps or 1, "steps", mark)

    def note_position(self, position: int) -> None:
        """Move the mark back if the counter has started again, as many do on resume."""
        if self.mark is not None and position < self.mark:
            self.mark = position

    def due(self, position: int) -> bool:
        return self.mark is None or position // self.interval > self.mark // self.interval

    def __str__(self) -> str:
        return f"every {self.interval:,} {self.unit}" if self.interval > 1 else f"every {self.unit[:-1]}"


def describe_schedule(config: Config) -> str:
    workers = config.settings.workers
    text = f"{counted(config.settings.total_episodes, 'episode')} {Schedule.of(config)}"
    if config.every_n_steps:
        counter = config.step_counter or "global_step"
        text += f" of {counter}" if isinstance(counter, str) else " of `step_counter`"
    if config.start_after:
        text += f", from {config.start_after:,} on"
    if workers:
        text += f", {counted(workers, 'worker')}"
    return f"{text}, in the background" if config.background else text


class TimeShare:
    """The share of the wall time that training spends waiting for evaluations."""

    def __init__(self) -> None:
        self._since: tuple[float, int] | None = None
        self._waited = 0.0
        self._count = 0
        self._said = False

    def add(self, waited: float, schedule: Schedule) -> str | None:
        """Take in how long an evaluation took. Returns advice, once, if the share is too large.

        The first evaluation is left out, since it also builds the envs.
        """
        now, position = time.monotonic(), schedule.mark or 0
        if self._since is None:
            self._since = now, position
            return None
        self._waited += waited
        self._count += 1
        elapsed = now - self._since[0]
        if (
            self._said
            or self._count < 2
            or schedule.unit == "validations"
            or self._waited < max(_WORTH_SAYING_S, elapsed / 4)
        ):
            return None
        self._said = True
        stride = max(schedule.interval, (position - self._since[1]) / self._count)
        interval = math.ceil(stride * 9 * self._waited / max(elapsed - self._waited, 1e-3))
        scale = 10 ** max(len(str(interval)) - 2, 0)
        return (
            f"Evaluation takes {self._waited / elapsed:.0%} of the wall time. "
            f"`every_n_{schedule.unit}={math.ceil(interval / scale) * scale:_}` would bring that to a tenth."
        )
