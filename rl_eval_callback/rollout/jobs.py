"""Who plays which episodes. Nothing here changes an episode's seed, its row or the size of its batch."""

from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction

from rl_eval_callback.rollout.checkpoint_sample import Opening


@dataclass(frozen=True)
class Shard:
    """A stretch of the episodes, as fractions, so that it can be handed out before the env is known."""

    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)

    def part(self, position: int, parts: int) -> "Shard":
        width = (self.high - self.low) / parts
        return Shard(self.low + position * width, self.low + (position + 1) * width)

    def within(self, episodes: range, total: int) -> "Shard":
        """The part of these episodes that it covers, as a shard of them."""
        low, high = ((each * total - episodes.start) / len(episodes) for each in (self.low, self.high))
        return Shard(min(max(low, Fraction(0)), Fraction(1)), min(max(high, Fraction(0)), Fraction(1)))

    def of(self, count: int) -> range:
        # Rounded up, so that the first shard is never empty.
        return range(-(-self.low * count // 1), -(-self.high * count // 1))


class Noise(Enum):
    """Whose noise a sampling policy is expected to get. All who share an evaluation must play it alike."""

    BY_EPISODE = auto()
    BY_ROUND = auto()
    """The rows of a round share the global generators, unless a trial shows that they need not."""
    ONLY_BY_ROUND = auto()


@dataclass(frozen=True)
class Job:
    """Play a shard of the episodes; or, if `replay` gives lengths by episode index, film those."""

    shard: Shard = Shard()
    replay: dict[int, int] = field(default_factory=dict)
    checks_refuse: bool = True
    """Whether a check that fires raises, or only leaves a note."""
    clips: bool | None = None
    """Whether to clip actions. None plays unclipped, and checks that clipping would change nothing."""
    only_checks: bool = False
    """Whether to play just a few steps of each task, to check the set-up."""
    may_move: bool = False
    """Whether its episodes might go to another worker next time. Playing then finds out if that is safe."""
    noise: Noise = Noise.BY_EPISODE
    is_stored: bool = False
    """Whether a checkpoint may follow, which needs the policy's memory, a sample and the opening."""
    opening: Opening | None = None
    """How the first episode began when these weights were scored before."""


def round_of(index: int, episodes: int, rows: int) -> range:
    first = index - index % rows
    return range(first, min(first + rows, episodes))


def runs_of(episodes: int, rows: int, job: Job, whole_rounds: bool) -> list[range]:
    """The runs of episodes to play. `whole_rounds` is for rows that share a generator, the env's or the policy's."""
    if job.only_checks:
        return [range(1)]
    if job.replay:
        runs = (round_of(index, episodes, rows) if whole_rounds else range(index, index + 1) for index in job.replay)
        return list(dict.fromkeys(runs))
    if whole_rounds:
        return [round_of(number * rows, episodes, rows) for number in job.shard.of(-(-episodes // rows))]
    return [job.shard.of(episodes)]
