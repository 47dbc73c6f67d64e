"""The `Listener` as all ranks see it. Rank 0 listens, and tells the others whether training clips, and of a refusal."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.listener import Listener
from rl_eval_callback.lightning.publisher import Publisher
from rl_eval_callback.lightning.ranks import OneRank
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.support.foreign import patched
from rl_eval_callback.support.generators import kept_generators


class News(NamedTuple):
    """What rank 0 has found out by listening."""

    clips: bool | None
    is_unheard: bool
    """Whether listening will never tell if training clips."""
    refusal: str | None = None


class SharedListener:
    """Runs the `Listener` of one fit, and decides from its findings whether evaluations clip their actions."""

    def __init__(self, view: ModuleView, ranks: OneRank, tell: Callable[[str, str], None]) -> None:
        """`tell` shows the user a note, once for each key."""
        self._view, self._ranks, self._tell = view, ranks, tell
        trainer = view.trainer
        self._listener = Listener(view, lambda: trainer.training, private.Counters(trainer).is_inside_a_batch)
        self.clips: bool | None = None
        """Whether training clips its actions; None until that is known."""
        self._is_unheard = self._played_clipped = False

    @property
    def due(self) -> float:
        """The number of batches from which `listen` has something to do."""
        return math.inf if self._ranks.rank else self._listener.due

    @property
    def earliest_news(self) -> float:
        """The number of batches before which there can be no news."""
        return 0 if self._listener.may_hear_at_once else self.due

    def listen(self, batches: int, publisher: Publisher, is_last: bool = False) -> News | None:
        """On rank 0, let the listener judge the batches so far. Returns what has changed, to be given to `share`."""
        if self._ranks.rank:
            return None
        listener = self._listener
        listener.note_bounds(_left_bounds(publisher))
        try:
            with kept_generators():
                checks = listener.after_batch(batches, publisher.setup.task if publisher.setup else None, is_last)
        except EvalError as error:
            return News(self.clips, self._is_unheard, str(error))
        for key, note in checks.notes.items():
            self._tell(key, note)
        news = News(self.clips if listener.clips is None else listener.clips, listener.is_unheard)
        return None if news == News(self.clips, self._is_unheard) else news

    def share(self, news: News | None) -> None:
        """Give rank 0's news to all ranks, which must all call this. A refusal is raised on each."""
        if (news := self._ranks.broadcast(news)) is not None:
            self.clips, self._is_unheard, refusal = news
            if refusal is not None:
                raise EvalError(refusal)

    def clips_for_evaluation(self) -> bool | None:
        """Whether an evaluation should clip now. While listening may yet tell, it does not."""
        is_listening = self._view.holds_training_env() and not self._is_unheard
        return False if self.clips is None and is_listening else self.clips

    def needs_clipped_score(self, publisher: Publisher) -> bool:
        """Whether training has turned out to clip, and the latest score was earned with actions that needed it."""
        is_new = bool(self.clips) and not self._played_clipped and not self._view.config.during_validation
        return is_new and _left_bounds(publisher)

    @contextmanager
    def evaluating(self, publisher: Publisher, only_checks: bool) -> Iterator[None]:
        """Pause the listener during an evaluation, and then tell it whether the actions left their bounds."""
        if not only_checks:
            self._played_clipped = bool(self.clips)
        with patched(self._listener, "is_paused", True):
            yield
        self._listener.note_bounds(_left_bounds(publisher))

    def end(self) -> None:
        self._listener.end()


def _left_bounds(publisher: Publisher) -> bool:
    return bool(publisher.result and publisher.result.metrics.get("out_of_bounds_rate"))
