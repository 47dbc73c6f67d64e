"""The clocks that the package reads in tests, so that no outcome follows the machine's speed."""

from pathlib import Path

from tests.processes import PATIENCE_S

WITNESSING = ("envs.slots", "envs.starts.witness", "rollout.providers")
"""The modules that time a build, a look and an evaluation, to choose whether to look."""
CHOOSING = (
    *("rollout.speed", "rollout.speed.batching", "rollout.speed.threads", "rollout.player", "rollout.observers"),
    *("workers.remote_envs", "reporting.terminal", "reporting.wandb_run", "lightning.schedule", "lightning.session"),
    *WITNESSING,
)
"""The modules in which a duration decides what is done or said."""
WAITING = ("workers.channel", "lightning.backlog", "lightning.ranks")
"""Those that wait for other processes, and so need the real clock."""
DATING = ("lightning.record_keeper",)
"""Those that write down the date. Only the order of two dates decides anything."""


class Clock:
    """Stands in for the module `time`. Each reading is one tick later, and a test may move it on further."""

    def __init__(self, tick=2**-20):
        self.now, self.tick = 0.0, tick

    def monotonic(self):
        self.now += self.tick
        return self.now

    perf_counter = monotonic


class StepClock:
    """Counts the steps of the `Timed` envs in any process, so that starting a worker takes no time."""

    def __init__(self):
        self._file, self._seen = Path("seconds"), 0

    def monotonic(self):
        # One reading late, or it would count steps whose heartbeats the reader has had no chance to hear.
        now, self._seen = self._seen, self._file.stat().st_size if self._file.exists() else 0
        return now


def use_clock(monkeypatch, clock, *modules):
    for module in modules:
        monkeypatch.setattr(f"rl_eval_callback.{module}.time", clock)
    return clock


def steady_clocks(monkeypatch):
    """Whatever is timed takes a microsecond, and other processes get all the time they need."""
    for module in CHOOSING:
        use_clock(monkeypatch, Clock(), module)
    monkeypatch.setattr("rl_eval_callback.lightning.backlog.GRACE_S", PATIENCE_S)
    monkeypatch.setattr("rl_eval_callback.workers.channel.CLOSE_PATIENCE_S", PATIENCE_S)
