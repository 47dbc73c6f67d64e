"""Which episode each row plays next."""

from collections import OrderedDict
from collections.abc import Iterable


class Lineup:
    """Episode `i` waits for row `i % rows`, unless it is known that its row makes no difference."""

    def __init__(self, episodes: range, rows: int, at_once: int) -> None:
        """The first `at_once` of the episodes are due to start."""
        self._rows = rows
        self.due = {index % rows: index for index in episodes[:at_once]}
        """The episodes that have a row and have not started, by row."""
        self._waiting = OrderedDict.fromkeys(episodes[at_once:])
        self._free: list[int] = []

    def take_due(self) -> dict[int, int]:
        due, self.due = self.due, {}
        return due

    def refill(self, ended: Iterable[tuple[int, int]], in_any_row: bool) -> None:
        """Find more episodes for the rows that have just played these, given as (row, episode)."""
        for row, index in ended:
            if not in_any_row and (following := index + self._rows) in self._waiting:
                self.due[row] = following
                del self._waiting[following]
            else:
                self._free.append(row)
        while in_any_row and self._free and self._waiting:
            self.due[self._free.pop()] = self._waiting.popitem(last=False)[0]
