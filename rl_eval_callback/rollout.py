"""The one loop."""

from collections.abc import Callable, Sequence

from rl_eval_callback.envs.protocol import Rows
from rl_eval_callback.policies.actor import Actor
from rl_eval_callback.results import Episode


def rollout(
    rows: Rows, actor: Actor, episodes: range, seed: int, watchers: Sequence[Callable[[int], None]]
) -> list[Episode]:
    """Play `episodes`. A row that finishes takes its next one. Watchers hear how many are finished."""
    records: list[Episode] = []
    rows.start(episodes[: rows.count])
    actor.begin_round(seed + episodes[0])
    finished: Sequence[Episode] = ()
    while True:
        for watch in watchers:
            watch(len(records))
        if finished:
            if len(records) == len(episodes):
                return records
            rows.start([record.index + rows.count for record in finished if record.index + rows.count in episodes])
        finished = rows.step(actor.act())
        records += finished
