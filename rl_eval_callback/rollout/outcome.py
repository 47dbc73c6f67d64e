"""What a player sends back, across processes and ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Failure
from rl_eval_callback.policies.memory_names import MemoryName
from rl_eval_callback.results import Episode
from rl_eval_callback.rollout.checkpoint_sample import Opening, Sample
from rl_eval_callback.rollout.jobs import Noise
from rl_eval_callback.rollout.trajectories import Trajectory


@dataclass(frozen=True)
class SetupSummary:
    """How the policy, the normalizer and the env were understood."""

    policy: str
    normalizer: str
    env: str
    rows: int
    step_limit: int | None
    task: Task


@dataclass
class Outcome:
    """The result of one job. Its dicts of episodes, counts, videos and trajectories are keyed by position."""

    episodes: dict[int, Episode] = field(default_factory=dict)
    setup: SetupSummary | None = None
    notes: dict[str, str] = field(default_factory=dict)
    out_of_bounds: dict[int, tuple[float, int]] = field(default_factory=dict)
    """On how many of how many steps the action left a bounded `Box`. Empty for other action spaces."""
    steps: int = 0
    paths: set[tuple[str | None, int | None]] = field(default_factory=set)
    """For each task, a digest of the observations if all episodes had the same ones, else None."""
    replayable: set[str | None] = field(default_factory=set)
    """The tasks of which an episode can be played again on its own, for filming."""
    is_divisible: bool = True
    """Whether the episodes could be shared out in any other way, with the same bits and no idle rounds."""
    tried_clipping: bool = False
    videos: dict[int, bytes] = field(default_factory=dict)
    trajectories: dict[int, Trajectory] = field(default_factory=dict)
    duration_s: float = 0.0
    seconds_by_task: defaultdict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    """The time that went into each task, summed over all players."""
    noise_needed: set[Noise] = field(default_factory=set)
    """The kinds of noise with which the episodes have to be played again. Usually there are none."""
    memory: frozenset[MemoryName] = frozenset()
    sample: Sample | None = None
    opening: Opening | None = None
    """`memory`, `sample` and `opening` are kept for a checkpoint."""

    def note_duration(self, seconds: float) -> None:
        """Take note of one player's time. Tasks that shared its batch share the time by their steps."""
        self.duration_s, steps = seconds, sum(each.length for each in self.episodes.values())
        for episode in self.episodes.values():
            self.seconds_by_task[episode.task] += seconds * episode.length / steps

    def out_of_bounds_rate(self) -> float:
        tasks = defaultdict(list)
        for position, counts in sorted(self.out_of_bounds.items()):
            tasks[self.episodes[position].task].append(counts)
        return fmean(sum(left for left, _ in task) / sum(steps for _, steps in task) for task in tasks.values())

    def most_out_of_bounds(self, count: int) -> dict[int, Episode]:
        """Up to `count` episodes of each task, since one task's env may clip where another's does not."""
        tasks = defaultdict(list)
        for position, (steps, _) in sorted(self.out_of_bounds.items(), key=lambda item: -item[1][0]):
            if steps:
                tasks[self.episodes[position].task].append(position)
        return {position: self.episodes[position] for task in tasks.values() for position in task[:count]}

    def is_one_episode_many_times(self) -> bool:
        """Whether all the episodes of each task were the same one."""
        results = {(each.task, each.reward, each.length, each.success) for each in self.episodes.values()}
        tasks = len({each.task for each in self.episodes.values()})
        alike = len(self.paths) == len(results) == tasks and all(path is not None for _, path in self.paths)
        return alike and len(self.episodes) > tasks


def merge(parts: Sequence[Outcome | Failure]) -> Outcome:
    """Join the outcomes of several players. If any has failed, raise the first failure."""
    merged = Outcome()
    for part in parts:
        if isinstance(part, Failure):
            raise part.error()
        merged.episodes |= part.episodes
        merged.setup = merged.setup or part.setup
        merged.replayable |= part.replayable
        merged.is_divisible &= part.is_divisible
        merged.notes |= part.notes
        merged.out_of_bounds |= part.out_of_bounds
        merged.steps += part.steps
        merged.paths |= part.paths
        merged.tried_clipping |= part.tried_clipping
        merged.videos |= part.videos
        merged.trajectories |= part.trajectories
        merged.noise_needed |= part.noise_needed
        merged.memory |= part.memory
        merged.sample, merged.opening = merged.sample or part.sample, merged.opening or part.opening
        for task, seconds in part.seconds_by_task.items():
            merged.seconds_by_task[task] += seconds
        merged.duration_s = max(merged.duration_s, part.duration_s)
    return merged
