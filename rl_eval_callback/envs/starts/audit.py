"""Replay an episode from a new env on the used ones, and revise the facts where they play it differently.

Building an env for every episode is always right, but slow. So an env is reused for as long as it can replay the
recording: a few times before it is trusted, and briefly after each evaluation.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rl_eval_callback.envs.description import counters_of, describe
from rl_eval_callback.envs.replay import EnvCopy, Recording, Transcript
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts import evidence
from rl_eval_callback.envs.starts.draws import StepDraws
from rl_eval_callback.envs.starts.factory_seeds import FactorySeeds
from rl_eval_callback.envs.starts.facts import Facts, Starts
from rl_eval_callback.envs.starts.probe import UNSEEDED
from rl_eval_callback.envs.starts.sequence import OwnSequence
from rl_eval_callback.errors import StartOver
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree

REPLAYS_BEFORE_TRUST = 3
LONGEST_RECORDING, LONGEST_RECORDING_OF_A_BATCH = 1000, 64
SHORTEST_REPLAY, REPLAYED_SHARE = 4, 0.002
_SEED_SHAPES_IT = "The factory's seed shapes the env."


class Audit:
    """Keeps the facts about one env, and the recording that tests them."""

    def __init__(self, slots: Slots, facts: Facts, judge: evidence.Judge) -> None:
        self._slots, self.facts, self._judge = slots, facts, judge
        self.recording: Recording | None = None
        self.sequence: OwnSequence | None = None
        self._proofs = 0
        self._has_passed = False
        """Whether an evaluation has been audited to its end with this recording."""
        self._harmless: set[int] = {0}
        """The numbers of resets that have been seen not to change an episode."""
        self._steps_proved: int | None = None
        """How long the recording was when an env with another seed last replayed it. None if none has."""
        self.seeds = FactorySeeds(slots)

    @property
    def can_replay(self) -> bool:
        """Whether a replay says anything about the env."""
        slots = self._slots
        is_repeatable = self.facts.starts is not Starts.CHANCE and not self.facts.is_noisy
        return slots.can_build and is_repeatable and not slots.stays_fresh

    def before_play(self) -> None:
        slots = self._slots
        self.seeds.watched.clear()
        if self.recording is not None and not self._has_passed and slots.can_build:
            # The first try was given up, perhaps before its first step, so its recording may prove nothing.
            self.recording, self._proofs, self._steps_proved = None, 0, None
            for slot, copy in enumerate(slots.copies):
                if copy is not None and copy.plays:
                    slots.renew(slot, copy.built_with)
        if self.facts.starts is Starts.SEQUENCE and self.sequence is None:
            self.sequence = OwnSequence(slots, self.facts)

    def record(self, slot: int, seed: int, copy: EnvCopy, observation: Tree) -> Recording:
        """Begin the recording of the first episode, which has just started."""
        longest = LONGEST_RECORDING_OF_A_BATCH if self._slots.is_batch else LONGEST_RECORDING
        counters, start = counters_of(copy.adapter.env), trees.digest(observation)
        self.recording = Recording(slot, seed, copy.built_with, copy.resets - 1, counters, longest, [start])
        if self._may_mix_seeds:
            self.recording.as_started = describe(copy.adapter.env)
        return self.recording

    def compare_seeds(self, slot: int, seed: int) -> None:
        """Where `admit` would ask for a new env, build it now, and see whether its seed has made it another env."""
        held, recording = self._slots.copies[slot], self.recording
        if recording is None or recording.as_started is None or not self._may_mix_seeds:
            return
        if seed == recording.built_with or seed in self.seeds.compared:
            return
        is_trusted = self._proofs >= REPLAYS_BEFORE_TRUST
        if held is not None and held.resets and (is_trusted or self._has_another_seed(held, recording)):
            return
        if not self.seeds.build_and_compare(recording, slot, seed):
            self._stop_mixing_seeds()

    def end_episode(self, slot: int) -> None:
        if self.seeds.end_episode(slot) and not self.facts.wears:
            self._revise(_SEED_SHAPES_IT, wears=True)

    def admit(self, slot: int, seed: int) -> bool:
        """Decide whether the slot's env may play the episode with this seed.

        The first few times, that takes a replay.
        """
        slots, copy, recording = self._slots, self._slots.copies[slot], self.recording
        assert copy is not None
        if not slots.can_build or self.facts.starts is Starts.CHANCE:
            return True
        seed_matters = slots.source.takes("seed") and not slots.is_batch
        built_for_it = not seed_matters or copy.built_with == seed
        if recording is None or not copy.resets or (seed_matters and built_for_it and not copy.is_stepped):
            return built_for_it
        if self._proofs >= REPLAYS_BEFORE_TRUST or not self.can_replay:
            return True
        if seed_matters and not self._has_another_seed(copy, recording):
            return built_for_it  # A factory's seed may shape the env for good, which this one cannot show.
        self._proofs += REPLAYS_BEFORE_TRUST if slots.is_batch else 1
        if recording.verify_on(slots.make_ready(slot)):
            self._steps_proved = len(recording.actions) if seed_matters else None
            return True
        if self._has_another_seed(copy, recording):
            self._stop_mixing_seeds()
        else:
            self._explain_failure(slot, recording)
        return slots.is_batch and self.facts.is_noisy

    def try_putting_back(self, slot: int) -> None:
        """Put back any of the slot's leftovers for which that is untried, and replace the env if a replay then fails.

        It may fail, since a simulator can keep a count of its own that has to match the env's.
        """
        slots, copy, recording = self._slots, self._slots.copies[slot], self.recording
        if not (slots.leftovers and copy and copy.as_new and recording) or self.facts.wears:
            return
        if self.can_replay and (paths := slots.leftovers.put_back_on_trial(copy.as_new)):
            with suppress(Exception):
                if self.replay_on_kept(recording, slot) == recording.expected():
                    slots.leftovers.accept(paths)
                    return
            slots.renew(slot, copy.built_with)

    def judge_draws(self, draws: StepDraws) -> None:
        """Start over if the steps so far may have shared the global generators. No replay would repeat those."""
        draws.pause()
        if draws.by_the_env:
            self._revise("The env draws from a global generator.", draws_globally=True)
        if draws.by_anyone:
            self._revise("The env or the policy draws from a global generator.", may_draw_unseen=True)

    def give_up_shortcut(self) -> None:
        """Revise the facts after a used env did not start as a new one does at that point of its sequence."""
        assert self.sequence is not None
        if self.sequence.jumps(self.facts):
            self._revise("A used env cannot jump back in its sequence.", hides_its_place=True)
        self._revise(None, wears=True)  # Its steps move the sequence on, or are counted.

    def after_play(self, steps: int, numbers: Collection[int]) -> None:
        """Test the envs after scoring these starts. Raises `StartOver` if a plain loop may have played otherwise."""
        slots, recording = self._slots, self.recording
        if recording is None or not numbers:
            return
        for slot in list(self.seeds.watched):
            self.end_episode(slot)
        briefly = max(SHORTEST_REPLAY, int(steps * REPLAYED_SHARE))
        if self.sequence is not None:
            self._verify_sequence(self.sequence, recording, briefly)
        if self.facts.starts is Starts.RESET_SEED and self.can_replay and not self.facts.wears:
            self._verify_most_used(recording, briefly)
        if self.facts.starts is Starts.RESET_SEED and self.can_replay and self.facts.counts_resets:
            # One more than was played, so that no level of a slower cycle fits between two later audits.
            self._probe_sequence(recording, {slots.held_out_resets + each for each in (*numbers, max(numbers) + 1)})
        if not self._has_passed:
            self._run_first_tests(recording)
        self._has_passed = True

    def replay_on_kept(self, recording: Recording, slot: int, steps: int | None = None) -> Transcript | None:
        """Replay the recording on the slot's env. Gives None if kept envs are never taken back to an earlier start."""
        if self.sequence is not None and self.sequence.jumps(self.facts):
            return recording.replay(self.sequence.jump(slot, recording.earlier_resets), steps)
        is_reused = self.facts.starts is Starts.RESET_SEED and not self.facts.wears
        return recording.replay(self._slots.make_ready(slot), steps) if is_reused else None

    def _revise(self, spoiled_by: str | None, **changes: Any) -> None:
        """Change the facts. If that spoils the episodes so far, `spoiled_by` says why, and they start over."""
        revised = replace(self.facts, **changes)
        assert any(getattr(self.facts, name) != value for name, value in changes.items()), "it would never end"
        self.facts = revised
        if spoiled_by is not None:
            raise StartOver(spoiled_by)

    @property
    def _may_mix_seeds(self) -> bool:
        """Whether a single env may play an episode that has another seed than the factory built it with."""
        slots, is_reused = self._slots, self.facts.starts is Starts.RESET_SEED and not self.facts.wears
        return (
            is_reused and self.can_replay and slots.source.takes("seed") and not (slots.is_batch or slots.source.split)
        )

    def _stop_mixing_seeds(self) -> None:
        """Give each episode its own env from now on. Any that has been played on another's is spoiled."""
        self._revise(None if self._steps_proved is None else _SEED_SHAPES_IT, wears=True)

    def _run_first_tests(self, recording: Recording) -> None:
        """Run the tests that are needed only once. They follow the first episodes, so that they shift no start."""
        slots, sequence, copy = self._slots, self.sequence, self._slots.make_ready(recording.slot)
        is_taken_as_seeded = not slots.can_build and self.facts.starts is Starts.RESET_SEED
        if is_taken_as_seeded and copy.start(recording.seed) != recording.outcomes[0]:
            self._revise(None, starts=Starts.CHANCE)
            slots.checks.note(UNSEEDED)
        if slots.is_batch and slots.checks.wants("shared_world") and copy.adapter.may_couple_rows:
            meddling = None
            with suppress(Exception):  # The env may reject random actions.
                meddling = evidence.meddle_with_row(copy, recording.seed)
            if meddling is not None:
                self._judge.rows(meddling, slots.checks)
        # Otherwise a replay on its own, of what was recorded beside other copies, shows that they share no world.
        is_unreplayed = self.facts.starts is Starts.CHANCE or (sequence is not None and not sequence.jumps(self.facts))
        if slots.can_build and (is_unreplayed or (len(slots.copies) == 1 and slots.source.off_limits)):
            self._probe_shared_world(recording, recording.slot)

    def _verify_most_used(self, recording: Recording, steps: int) -> None:
        slots, trusted = self._slots, self._proofs >= REPLAYS_BEFORE_TRUST
        used = {slot: copy for slot, copy in enumerate(slots.copies) if copy and copy.plays}
        others = [slot for slot, copy in used.items() if self._has_another_seed(copy, recording)]
        if others and self._steps_proved is not None and self._steps_proved < len(recording.actions):
            # They were admitted while the recorded episode was still going on.
            self._steps_proved = len(recording.actions)
            if not recording.verify_on(slots.make_ready(others[0])):
                self._explain_failure(others[0], recording)
                return
        alike = [slot for slot in used if trusted or slot not in others]
        if not alike:
            return
        most_reset = max(reversed(alike), key=lambda slot: used[slot].resets)
        if not recording.verify_on(slots.make_ready(most_reset), steps):
            self._explain_failure(most_reset, recording)
            return
        # Wear may follow anything that the env counts, so the copy that leads each count is held to it as well.
        leaders = self._leaders({slot: used[slot] for slot in alike}, recording)
        for slot in sorted(leaders - {most_reset}):
            if not recording.verify_on(slots.make_ready(slot)):
                self._explain_failure(slot, recording)
                return

    def _leaders(self, used: dict[int, EnvCopy], recording: Recording) -> set[int]:
        counted = recording.counted
        counters = {slot: counters_of(copy.adapter.env) for slot, copy in used.items()} if counted else {}
        return {max(counters, key=lambda slot: counters[slot].get(path, 0)) for path in counted}

    def _explain_failure(self, slot: int, recording: Recording) -> None:
        """Find out why the slot's env does not repeat the recording, and revise the facts.

        Replaying on a new env tells an env that wears from one that is noisy, and from a change that reaches all envs.
        """
        slots, used = self._slots, self._slots.make_ready(slot)
        resets = used.resets - 1
        draws = evidence.reset_for_generators(used, recording.seed)
        on_used = recording.replay(used) if self._has_passed else None
        on_new = recording.replay(self._build_as_recorded(slot, recording))
        if on_new == recording.expected():
            if not slots.source.takes("seed") and slots.checks.wants("env_generator"):
                new = (evidence.reset_for_generators(slots.renew(slot, slots.seed), recording.seed) for _ in range(2))
                self._judge.generators(draws, next(new), next(new), slots.checks)
            if not self.facts.counts_resets:  # Where we cannot see, it may count them all the same.
                self._probe_sequence(recording, {min(resets, slots.held_out_resets + slots.start_count - 1)})
            if not self.facts.wears:  # That test may have found noise, which has the same cure.
                self._revise("The env changes as it is used.", wears=True)
        elif on_new == on_used:  # As when it borrows training's statistics.
            recording.amend(on_new)
        elif self._has_passed:
            slots.reopen("A new env no longer plays as the kept ones do.")
        else:
            self._probe_shared_world(recording, slot)
            self._revise(None, is_noisy=True, wears=self.facts.wears or not slots.is_batch)

    def _probe_sequence(self, recording: Recording, positions: set[int]) -> None:
        """Test whether resets alone change the recorded episode, after each of these numbers of them."""
        slots, walker, has_worn = self._slots, None, False

        def verify(copy: EnvCopy, position: int) -> bool:
            while copy.resets < position:
                copy.reset(slots.seed_of(copy.resets))
            return recording.verify_on(copy)

        for position in sorted(positions - self._harmless):
            # One env serves them all, unless its own replays have changed it.
            if walker is None or self.facts.wears or not verify(walker, position):
                has_worn |= walker is not None
                if not verify(walker := slots.renew(recording.slot, recording.built_with), position):
                    self._take_for_sequence(recording)
                    return
            self._harmless.add(position)
        if has_worn and not self.facts.wears:
            self._revise("The env changes as it is used.", wears=True)

    def _take_for_sequence(self, recording: Recording) -> None:
        slots = self._slots
        if not recording.verify_on(self._build_as_recorded(recording.slot, recording)):
            self._revise(None, is_noisy=True, wears=self.facts.wears or not slots.is_batch)
            return
        slots.split_if_possible()
        self._has_passed = False
        # What was taken for wear may have been the sequence. A sequence is held to its own tests of wear.
        self._revise("Resets alone change the env.", starts=Starts.SEQUENCE, wears=slots.always_wears)

    def _verify_sequence(self, sequence: OwnSequence, recording: Recording, briefly: int) -> None:
        slots, slot = self._slots, sequence.most_played_like(recording.slot)
        if sequence.jumps(self.facts):
            with suppress(Exception):  # The env may fail in a state that we have pieced together.
                lengths = [briefly] if self._has_passed else [None] * REPLAYS_BEFORE_TRUST
                if all(recording.verify_on(sequence.jump(slot, recording.earlier_resets), each) for each in lengths):
                    return
            self.give_up_shortcut()
        elif not self.facts.wears and (used := slots.make_ready(slot)).plays > 1:
            # It has walked on, and cannot go back. So it and a new env play the recorded actions one place further.
            position, on_used = used.resets, _try_replay(recording, used)
            if on_used != _try_replay(recording, sequence.walk(slots.renew(slot, slots.seed), slot, position)):
                self._revise("The env changes as it is used.", wears=True)

    def _probe_shared_world(self, recording: Recording, slot: int) -> None:
        slots = self._slots
        is_alone = slots.source.settings.num_envs == 1 and not slots.source.off_limits
        if not slots.is_batch and not is_alone and slots.checks.wants("shared_world"):
            with slots.build_spare(slot) as other:
                if other is not None:
                    build = partial(self._build_as_recorded, slot, recording)
                    self._judge.copies(evidence.meddle_with_copy(recording, build, other), slots.checks)

    def _build_as_recorded(self, slot: int, recording: Recording) -> EnvCopy:
        """Build a new env in the slot, and reset it as often as the recorded one was before its episode."""
        new = self._slots.renew(slot, recording.built_with)
        if self.sequence is not None:
            return self.sequence.walk(new, slot, recording.earlier_resets)
        while new.resets < recording.earlier_resets:
            new.reset(self._slots.seed)
        return new

    def _has_another_seed(self, copy: EnvCopy, recording: Recording) -> bool:
        return self._slots.source.takes("seed") and copy.built_with != recording.built_with


def _try_replay(recording: Recording, copy: EnvCopy) -> Transcript:
    """Replay the recording. The result is empty if the env rejects the actions, which suited another start."""
    with suppress(Exception):
        return recording.replay(copy)
    return ()
