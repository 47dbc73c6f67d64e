"""The rule that gives each episode an env that is as good as new.

Building an env for every episode is always right, but slow. So an env is reused for as long as it can replay an
episode that was recorded on a new one: a few times before it is trusted, and briefly after each evaluation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rl_eval_callback.envs import replay_checks
from rl_eval_callback.envs.adapter import Adapter
from rl_eval_callback.envs.replay import EnvCopy, Recording, counters_of
from rl_eval_callback.envs.sequence import OwnSequence
from rl_eval_callback.envs.slots import Build, Prepare, Slots
from rl_eval_callback.envs.source import EnvSource, Reopen
from rl_eval_callback.envs.starts import SEED_IS_FIXED, UNSEEDED, Starts, TwoStarts, find_starts
from rl_eval_callback.errors import Checks, StartOver
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree

REPLAYS_BEFORE_TRUST = 3
LONGEST_RECORDING, LONGEST_RECORDING_OF_A_BATCH = 1000, 64
SHORTEST_REPLAY, REPLAYED_SHARE = 4, 0.002
_HELD_OUT_STARTS_TO_COMPARE = 6
_NOT_HELD_OUT = (
    "of the fit's evaluations, so this score is not held out. Give the env or `reset_options` others for it."
)


class FreshEnvs:
    def __init__(self, adapters: Sequence[Adapter | None], build: Build | None, source: EnvSource) -> None:
        self.slots, self._source = Slots(adapters, build, source), source
        self.starts: Starts | None = None
        self._sequence: OwnSequence | None = None
        self._recording: Recording | None = None
        self._wears, self._needs_proof = self[0].wears, not self[0].stays_fresh
        self._proofs = 0
        self._looked_once = False
        self.draws_globally = False
        """Whether the env's steps take from the global generators, so that each episode needs their state to itself."""

    def __getitem__(self, slot: int) -> Adapter:
        copy = self.slots.copies[slot]
        assert copy is not None
        return copy.adapter

    @contextmanager
    def ready(self, prepare: Prepare, checks: Checks, first: int) -> Iterator[None]:
        """Surrounds one evaluation, which begins with start number `first`."""
        self._checks = checks
        with self.slots.in_use(prepare, checks):
            self.starts = self.starts or self._find_starts(self.slots.seed_of(first))
            if self._recording is not None and not self._looked_once and self.slots.can_build:
                self._record_again()
            yield

    def start(self, slot: int, number: int) -> tuple[Tree, object, Recording | None]:
        """Reset the slot's env. The first episode comes with a recording, which its steps should go through."""
        slots, seed = self.slots, self.slots.seed_of(number)
        if self._sequence is not None:
            copy, (observation, info) = self._sequence.start(slot, number, needs_new_env=self._recording is None)
        else:
            copy = slots.ready(slot) if self._can_start(slot, seed) else self._renew(slot, seed)
            observation, info = copy.reset(seed)
        copy.plays += 1
        if self._recording is not None:
            return observation, info, None
        longest = LONGEST_RECORDING_OF_A_BATCH if slots.is_batch else LONGEST_RECORDING
        start, counters = trees.digest(observation), counters_of(copy.adapter.env)
        self._recording = Recording(number, seed, copy.built_with, copy.resets - 1, start, counters, longest)
        self._recorded_in = slot
        return observation, info, self._recording if slots.can_build and self._needs_proof else None

    def prove_reuse(self, steps: int) -> None:
        """After `steps` have been scored. Raises `StartOver` if they may have been played on worn envs."""
        slots, recording, sequence = self.slots, self._recording, self._sequence
        if recording is None:
            return
        self._heed_global_draws(recording)
        first_time, briefly = not self._looked_once, max(SHORTEST_REPLAY, int(steps * REPLAYED_SHARE))
        if sequence is not None and sequence.jumps:
            lengths = [None] * REPLAYS_BEFORE_TRUST if first_time else [briefly]
            if not all(sequence.repeats(recording, self._recorded_in, length) for length in lengths):
                sequence.give_up_jumping()
        self._looked_once = True
        if not slots.can_build:
            if first_time and slots.ready(self._recorded_in).start(recording.seed) != recording.start:
                self.starts = Starts.CHANCE
                self._checks.note(UNSEEDED)
            return
        # A replay on its own, of what was recorded beside other copies, shows that they share no world.
        is_unreplayed = sequence is not None and not sequence.jumps
        if first_time and (is_unreplayed or (len(slots.copies) == 1 and self._source.off_limits)):
            self._refuse_shared_world(recording, self._recorded_in)
        if self.starts is Starts.RESET_SEED and not self._wears and self._needs_proof:
            self._replay_most_used(recording, briefly)

    def compare_held_out_starts(self) -> None:
        """After the episodes, so that its resets shift nothing."""
        slots, usual = self.slots, self._source.settings.held_out_from
        if usual is not None and self._sequence is not None:
            seen, count = self._sequence.seen_before()
            if seen:
                self._checks.note(f"{seen} of the {count} held-out starts are also those {_NOT_HELD_OUT}")
        elif usual is not None and self.starts is Starts.RESET_SEED:
            copy = slots.ready(self._recorded_in)
            seeds = map(slots.seed_of, range(min(slots.start_count, _HELD_OUT_STARTS_TO_COMPARE)))
            if all(copy.start(seed) == copy.start(seed - slots.seed + usual) for seed in seeds):
                self._checks.note(f"The held-out seeds give the same starts as those {_NOT_HELD_OUT}")

    def _record_again(self) -> None:
        """The first try was given up, perhaps before its first step, so its recording may prove nothing."""
        self._recording, self._proofs = None, 0
        for slot, copy in enumerate(self.slots.copies):
            if copy is not None and copy.plays:
                self.slots.renew(slot, copy.built_with)

    def _heed_global_draws(self, recording: Recording) -> None:
        if recording.drew_globally and not self.draws_globally:
            self.draws_globally = True
            raise StartOver

    def _find_starts(self, trial_seed: int) -> Starts:
        slots, source, copy = self.slots, self._source, self.slots.ready(0)
        if not slots.can_build:  # It cannot be rewound, so no trial reset may come before its episodes.
            return Starts.RESET_SEED
        if copy.adapter.ignores_seed and source.takes("seed"):
            return Starts.FACTORY_SEED
        first = TwoStarts(copy, trial_seed)
        follows = first.look_alike and not first.draws and not copy.adapter.ignores_seed
        if source.leaves_seed_alone(env_follows_its_reset_seed=follows):
            if slots.renew(0, slots.seed).start(trial_seed) != first.observations[0]:
                raise Reopen(source, overrides_seed=True)
            slots.renew(0, slots.seed)
        if follows:
            if first.were_counted and self[0] is copy.adapter and not copy.adapter.stays_fresh:
                self._set_aside(copy)
            return Starts.RESET_SEED
        starts = find_starts(first, lambda seed: slots.renew(0, seed), slots.seed, source.takes("seed"))
        if starts is Starts.SEQUENCE and slots.is_batch and first.rows_walk_in_step():
            replay_checks.refuse_rows_in_step(source, self[0], self._checks)
        elif starts is not Starts.RESET_SEED and source.takes("seed") and source.split and not source.must_split:
            raise Reopen(source, may_split=False)  # Only the factory can seed it, a whole round at a time.
        if starts is Starts.CHANCE or copy.adapter.ignores_seed:
            self._checks.note(UNSEEDED if starts is Starts.CHANCE else SEED_IS_FIXED)
        if starts is Starts.SEQUENCE:
            self._sequence = OwnSequence(slots, first, self._wears)
        slots.renew(0, slots.seed)
        return starts

    def _set_aside(self, tried: EnvCopy) -> None:
        """The first episode is recorded on a new env. The tried one takes the next slot, and is held to that."""
        if self.slots.copies[1:2] == [None] and not self._source.split and not self._source.holds_some_rows:
            self.slots.copies[:2] = None, tried
        self.slots.renew(0, tried.built_with)

    def _can_start(self, slot: int, seed: int) -> bool:
        slots, copy, recording = self.slots, self.slots.copies[slot], self._recording
        if copy is None or not slots.can_build or self.starts is Starts.CHANCE:
            return copy is not None
        seed_matters = self._source.takes("seed") and (self.starts is Starts.FACTORY_SEED or not slots.is_batch)
        built_for_another = seed_matters and copy.built_with != seed
        if self._wears or self.starts is Starts.FACTORY_SEED:
            return not copy.resets and not built_for_another
        if recording is None or not copy.resets:
            return not built_for_another
        if self._proofs >= REPLAYS_BEFORE_TRUST or not self._needs_proof:
            return True
        if seed_matters and not self._differs_by_seed(copy, recording):
            return not built_for_another  # A factory's seed may shape the env for good, which this one cannot show.
        self._proofs += REPLAYS_BEFORE_TRUST if slots.is_batch else 1
        return self._replay(slot, recording)

    def _differs_by_seed(self, copy: EnvCopy, recording: Recording) -> bool:
        return self._source.takes("seed") and copy.built_with != recording.built_with

    def _replay_most_used(self, recording: Recording, steps: int) -> None:
        trusted = self._proofs >= REPLAYS_BEFORE_TRUST
        used = {slot: copy for slot, copy in enumerate(self.slots.copies) if copy and copy.plays}
        alike = [slot for slot, copy in used.items() if trusted or not self._differs_by_seed(copy, recording)]
        if not alike:
            return
        self._replay(most_reset := max(reversed(alike), key=lambda slot: used[slot].resets), recording, steps)
        if self._wears or not self._needs_proof:
            return
        # Wear may follow anything that the env counts, so the copy that leads each count is held to it as well.
        counters = {slot: counters_of(self[slot].env) for slot in alike if recording.counted}
        leaders = {max(counters, key=lambda slot: counters[slot][at : at + 1]) for at in recording.counted}
        for slot in leaders - {most_reset}:
            self._replay(slot, recording)

    def _replay(self, slot: int, recording: Recording, steps: int | None = None) -> bool:
        self._heed_global_draws(recording)
        slots, copy = self.slots, self.slots.ready(slot)
        if recording.repeats_on(copy, steps):
            return True
        if self._differs_by_seed(copy, recording) and steps is None:
            self._wears = True
            return False
        draws = replay_checks.generators_after_reset(copy, recording.seed)
        if not recording.repeats_on(self._as_recorded(slot, recording)):  # Then it is noise, and not wear.
            self._refuse_shared_world(recording, slot)
            self._wears, self._needs_proof = not slots.is_batch, False
            return slots.is_batch
        if not self._source.takes("seed"):
            replay_checks.refuse_own_generator(
                draws, lambda: slots.renew(slot, slots.seed), recording.seed, self._checks
            )
        self._wears = True
        raise StartOver

    def _as_recorded(self, slot: int, recording: Recording) -> EnvCopy:
        """A new env, in the state in which the recorded one was before its episode."""
        copy = self._renew(slot, recording.built_with)
        if self._sequence is not None:
            return self._sequence.walk(copy, slot, recording.earlier_resets)
        for _ in range(recording.earlier_resets):
            copy.reset(self.slots.seed)
        return copy

    def _refuse_shared_world(self, recording: Recording, slot: int) -> None:
        if not self.slots.is_batch and self._checks.wants("shared_world"):
            with self.slots.spare(slot) as other:
                if other is not None:
                    replay_checks.refuse_shared_world(
                        recording, lambda: self._as_recorded(slot, recording), other, self._checks
                    )

    def _renew(self, slot: int, seed: int) -> EnvCopy:
        serves_all_rounds = self.starts is Starts.RESET_SEED and self.slots.is_batch and not self._wears
        return self.slots.renew(slot, self.slots.seed if serves_all_rounds else seed)
