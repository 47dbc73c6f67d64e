"""Has a cap that the user never asked for cut an episode short?"""

from collections.abc import Iterable

from rl_eval_callback.errors import Finding
from rl_eval_callback.results import Episode
from rl_eval_callback.settings import Settings


def ended_by_default_cap(episodes: Iterable[Episode], settings: Settings) -> Finding | None:
    """Find an episode that our default cap has ended. A plain loop would have played on, and scored otherwise."""
    for episode in episodes:
        own = settings if episode.task is None else settings.of_task(episode.task)
        if episode.ended == "capped" and own.max_episode_steps is None:
            task = "" if episode.task is None else f" of the task {episode.task!r}"
            return Finding(
                "cap",
                f"Episode {episode.index}{task} was still running after {episode.length:,} steps, where our default "
                "cap ended it, so its return is not the whole episode's. Pass `max_episode_steps`: at least the "
                "length of the longest episode to score it whole, or the length at which to cut an endless one.",
            )
    return None
