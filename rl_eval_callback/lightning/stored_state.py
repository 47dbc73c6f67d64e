"""What goes with the weights during one fit: what the policy and the normalizer have learned, and their sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_eval_callback.checkpoints import stored_sample
from rl_eval_callback.checkpoints.data.measuring import LIMIT, measure
from rl_eval_callback.checkpoints.formats import CALLED
from rl_eval_callback.checkpoints.learned.capturing import Capture, Entry
from rl_eval_callback.checkpoints.learned.finding import Found, data_of
from rl_eval_callback.checkpoints.learned.given import digests_of_read
from rl_eval_callback.checkpoints.learned.target import PARTS, Part
from rl_eval_callback.checkpoints.rebuilding import entries_of, names
from rl_eval_callback.lightning import private, timing
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.policies.memory_names import MemoryName
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.support.foreign import patched

_NO_SAMPLE = {"sample": None, "opening": None}


@dataclass(frozen=True)
class LiveData:
    """The data of the policy and the normalizer at one moment. It holds their live values, and no copies."""

    found: dict[Part, Found]
    env_statistics: dict[str, Any] | None

    def digests(self) -> dict[str, Any]:
        by_part = {str(part): each.digests(only_read=part == "policy") for part, each in self.found.items()}
        return by_part | {"env_statistics": measure(self.env_statistics).digest, "read": self.read()}

    def read(self) -> dict[str, int]:
        return {path: digest for each in self.found.values() for path, digest in digests_of_read(each).items()}


@dataclass
class Scored:
    """The state that one evaluation plays."""

    global_step: int
    batches: int
    memory: frozenset[MemoryName]
    """What was known to be memory by then."""
    digests: dict[str, Any]
    weights: list[int]
    weights_at_a_glance: list[object]
    learned: dict[str, Any]
    """The encoded data. It is empty unless the score may rank a checkpoint."""
    sample: dict[str, Any] = field(default_factory=_NO_SAMPLE.copy)
    """The sample, the opening and the memory, which arrive with the score."""


class StoredState:
    """Makes the part of our checkpoint state that goes with the weights."""

    def __init__(self, view: ModuleView, warn: Callable[[str], None]) -> None:
        """Note what the module holds at first. Call it before the module's `setup`."""
        self._view, self._batches = view, private.Counters(view.trainer).batches
        self._warn, self._told = warn, set[str]()
        self.memory = frozenset[MemoryName]()
        self.unplaced: dict[Part, dict[str, Entry]] = {}
        """What a resumed checkpoint holds and the module has no place for. Later checkpoints keep it."""
        self._captures = {part: Capture(view.module, part, found) for part, found in self._find(self.memory).items()}
        self._scored: Scored | None = None

    def first(self, part: Part) -> Mapping[str, Entry]:
        return self._captures[part].first

    def note_start_of_training(self, resumed: Mapping[Part, Mapping[str, Entry]]) -> None:
        for part, found in self._find(self.memory).items():
            self._captures[part].note_start_of_training(found, resumed.get(part, {}))

    def note_end_of_training(self) -> None:
        for part, found in self._find(self.memory).items():
            self._captures[part].note_changes(found)

    def begin_evaluation(self, is_ranked: bool) -> Scored:
        live = self._live_data(self.memory)
        view, learned = self._view, self._learned(live) if is_ranked else {}
        weights = view.weights_fingerprint(), view.weights_at_a_glance()
        self._scored = Scored(view.trainer.global_step, self._batches(), self.memory, live.digests(), *weights, learned)
        return self._scored

    def end_evaluation(self, scored: Scored | None, outcome: Outcome) -> None:
        """Take in the sample and the memory. `scored` is None for an evaluation that only checked the set-up."""
        self.memory |= outcome.memory
        if scored is not None:
            sample, opening = stored_sample.written(outcome.sample), stored_sample.written_opening(outcome.opening)
            scored.sample = {"sample": sample, "opening": opening, "memory": sorted(self.memory)}

    def has_moved(self, live: LiveData | None = None) -> bool:
        """Whether the step, a weight or any stored data has changed since the latest evaluation began."""
        scored = self._scored
        if scored is None or scored.global_step != self._view.trainer.global_step:
            return True
        is_saving = live is not None
        live = live if live is not None and scored.memory == self.memory else self._live_data(scored.memory)
        if scored.digests != live.digests():
            return True
        if is_saving and scored.batches == self._batches():  # Only a hook can have run, such as one that averages.
            return scored.weights_at_a_glance != self._view.weights_at_a_glance()
        return scored.weights != self._view.weights_fingerprint()

    def for_checkpoint(self) -> dict[str, Any]:
        live, scored = self._live_data(self.memory), self._scored
        has_sample = scored is not None and scored.sample != _NO_SAMPLE
        # Until its first average, `WeightAveraging` saves other weights than those that are scored.
        is_scored = has_sample and not timing.awaits_first_average(self._view.trainer) and not self.has_moved(live)
        sample = scored.sample if scored is not None and is_scored else _NO_SAMPLE
        read = live.read() if sample["sample"] is None else {}
        return self._joined(self._learned(live), sample, read)

    def dump_checkpoint(self, scored: Scored) -> dict[str, Any]:
        """Lightning's whole checkpoint for a ranked evaluation, with the data that was captured when that began."""
        with patched(
            self, "for_checkpoint", lambda: self._joined(scored.learned, scored.sample, scored.digests["read"])
        ):
            return private.dump_checkpoint(self._view.trainer)

    def _joined(self, learned: dict[str, Any], sample: dict[str, Any], read: Mapping[str, Any]) -> dict[str, Any]:
        """The stored state. `read` has a digest of each value that the policy or the normalizer reads."""
        stored = {path for part in PARTS for path in entries_of(learned, part)}
        given = {path: digest for path, digest in read.items() if path not in stored and sample["sample"] is None}
        return learned | sample | {"given": given, "memory": sorted(self.memory), "unplaced": self.unplaced}

    def _learned(self, live: LiveData) -> dict[str, Any]:
        replacements = self._view.replacements()
        policy, values = (self._captures[part].entries(live.found[part], replacements) for part in PARTS)
        self._tell_of_lost(policy, live.found["policy"])
        self._tell_of_lost(values, live.found["normalizer"])
        called = {"kind": CALLED, "values": values} if live.found["normalizer"].places is not None else None
        return {"policy_arrays": policy, "normalizer": live.env_statistics or called}

    def _tell_of_lost(self, entries: Mapping[str, Entry], found: Found) -> None:
        """Warn of data that is too large, while the user can still save it. Lightning stores the hparams."""
        lost = {path for path, each in entries.items() if "value" not in each and not found.data[path].place.is_hparam}
        if new := sorted(lost - self._told):
            self._told |= lost
            self._warn(
                f"Training changes {names(new)}, which does not fit into the {LIMIT >> 20} MiB that we add to a "
                "checkpoint. Unless the module saves it in `on_save_checkpoint`, it is lost: make it a buffer."
            )

    def _live_data(self, memory: frozenset[MemoryName]) -> LiveData:
        statistics = self._view.env_statistics()
        return LiveData(self._find(memory), None if statistics is None else statistics.state())

    def _find(self, memory: frozenset[MemoryName]) -> dict[Part, Found]:
        target = self._view.target()
        return {part: data_of(target, part, memory) for part in PARTS}
