"""Watch for memory that the trial calls did not show: a counter that matters from step 60, or a latch."""

from collections.abc import Callable
from dataclasses import replace

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.errors import StartOver
from rl_eval_callback.policies import freezing, memory
from rl_eval_callback.policies.journal.records import Place, names_of
from rl_eval_callback.policies.resetting import Key, resets_in, run_reset
from rl_eval_callback.policies.trials import agree
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators

_CALLS_BETWEEN_LOOKS = 13


class LateMemory:
    """Watches the policy's state during play.

    On finding memory, it starts the evaluation over with a `reset()` that blanks it, or else reports to `judge`.
    """

    def __init__(self, evidence: Evidence, judge: Callable[[Evidence], None], in_rounds: bool, looks: bool) -> None:
        """`looks` says whether to compare some answers with those of a policy that has had no earlier calls."""
        self._evidence, self._judge, self._in_rounds, self._looks = evidence, judge, in_rounds, looks and not in_rounds
        self._trials, self._copy = evidence.trials, evidence.trials.copy
        self.next_look = 2 if self._looks and self._trials.state() else 0
        """The call at which to see again whether the scratch data changes an answer; 0 if there is none."""

    def look(self, act: Act, step: Step) -> Actions:
        """Act, and see whether a policy without the earlier calls would have done the same."""
        blank = self._trials.call_aside(step, self._copy.journal.rewind)
        actions, calls = act(step), self.next_look
        if agree(blank, actions):
            self.next_look += min(_CALLS_BETWEEN_LOOKS, calls) if memory.counts_calls(self._trials.state()) else calls
        else:
            self._on_memory()
        return actions

    def on_new_state(self, places: list[Place], calls: int) -> None:
        """Handle places that call number `calls` has changed, and that the trial calls left alone."""
        if self._trials.plan.scratch is not None:  # It may have put a hidden value there.
            self._trials.plan.scratch.give_up()
        self._judge_statistics(places)
        if not self._trials.plan.resets:
            self._copy.logs.update(filter(self._copy.may_be_users_log, places))
        if not self._in_rounds:
            self._start_over_with(self._probe_resets([place for place in places if not place.is_new_entry]))
            self.next_look = calls + 1 if self._looks else 0

    def finish(self) -> None:
        """After the episodes, compare what the journal does not watch at every step, such as a large array."""
        trials, journal = self._trials, self._copy.journal
        known = set(journal.written)
        if not (places := [place for place in journal.note_changes(thorough=True) if place not in known]):
            return
        self.on_new_state(places, 0)
        if self._looks:
            values = {place: place.read() for place in self._copy.logs}
            is_alike = trials.call().is_like(trials.first)
            for place, value in values.items():
                place.write(value)
            if not is_alike:
                self._on_memory()

    def _on_memory(self) -> None:
        state, self.next_look = self._trials.state(), 0
        self._copy.logs.clear()
        with kept_generators():
            self._start_over_with(self._evidence.resets.probe_spares(self._copy, state))
        self._judge(replace(self._evidence, hasty_statistics=None, memory=names_of(state)))

    def _probe_resets(self, places: list[Place]) -> list[Key]:
        """Run the spare resets, and give those that blank any of these places. The policy's state is then put back."""
        journal = self._copy.journal
        with kept_generators(self._copy.generators):
            keys = self._evidence.resets.probe_spares(self._copy, places) if places else []
            resets, values = resets_in(self._copy), {place: place.read() for place in journal.written}
            blanking = [key for key in keys if run_reset(resets[key], places)]
        if keys:
            for place in journal.written:
                place.write(values.get(place, place.saved))
            journal.start_watching()
        return blanking

    def _start_over_with(self, resets: list[Key]) -> None:
        if resets:
            self._evidence.resets.needed.update(resets)
            raise StartOver("The policy has a memory that its `reset()` has to blank.")

    def _judge_statistics(self, places: list[Place]) -> None:
        moved = [each for each in places if freezing.is_normalizers(self._trials, each)]
        if any(isinstance(place.read(), (*trees.ARRAYS, float)) for place in moved):
            self._judge(replace(self._evidence, hasty_statistics=None, moved_statistics=names_of(moved)))
