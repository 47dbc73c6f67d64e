"""Who plays which episodes. Nothing here changes an episode's seed, its row or the size of its batch."""

from dataclasses import dataclass, field
from fractions import Fraction


@dataclass(frozen=True)
class Share:
    """A stretch of the episodes, as fractions, so that it can be handed out before the env is known."""

    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)

    def part(self, position: int, parts: int) -> "Share":
        width = (self.high - self.low) / parts
        return Share(self.low + position * width, self.low + (position + 1) * width)

    def of(self, count: int) -> range:
        # Rounded up, so that the first share is never empty.
        return range(-(-self.low * count // 1), -(-self.high * count // 1))


@dataclass(frozen=True)
class Job:
    """Play a share of the episodes; or, if `replay` gives lengths by episode index, film those."""

    share: Share = Share()
    replay: dict[int, int] = field(default_factory=dict)


def round_of(index: int, episodes: int, rows: int) -> range:
    first = index - index % rows
    return range(first, min(first + rows, episodes))


def plan(episodes: int, rows: int, share: Share, *, whole_rounds: bool, refill: bool) -> list[range]:
    """The runs of episodes that each make one rollout.

    `whole_rounds` is for rows that share a generator, the env's or a sampling policy's. Without `refill`, a row
    that has finished waits for the others.
    """
    if whole_rounds:
        return [round_of(number * rows, episodes, rows) for number in share.of(-(-episodes // rows))]
    own = share.of(episodes)
    size = len(own) if refill else rows
    return [own[start : start + size] for start in range(0, len(own), size or 1)]
