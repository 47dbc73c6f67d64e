"""The envs that we hold, and the rule that gives each episode one that is as good as new.

Building an env for every episode is always right, but slow. So an env is reused for as long as it can replay an
episode that was recorded on a new one: a few times before it is trusted, and briefly after each evaluation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rl_eval_callback import trees
from rl_eval_callback.envs import held_out, suspects
from rl_eval_callback.envs.adapter import Adapter, BatchAdapter
from rl_eval_callback.envs.replay import Copy, Recording, counters_of
from rl_eval_callback.envs.source import EnvSource, Reopen
from rl_eval_callback.envs.starts import SEED_IS_FIXED, UNSEEDED, Starts, TwoStarts, Walk, find_starts
from rl_eval_callback.errors import Checks, EvalError, StartOver
from rl_eval_callback.foreign import Env
from rl_eval_callback.trees import Tree

Prepare = Callable[[Env, ExitStack], object]
"""Called with each env before it is played. What it puts on the stack is undone after the evaluation."""

REPLAYS_BEFORE_TRUST = 3
LONGEST_RECORDING, LONGEST_RECORDING_OF_A_BATCH = 1000, 64
SHORTEST_REPLAY, REPLAYED_SHARE = 4, 0.005


class Copies:
    """Start number `n` is episode `n` of a single env, or round `n` of a batched one."""

    def __init__(
        self, adapters: Sequence[Adapter | None], build: Callable[[int, int], Adapter] | None, source: EnvSource
    ) -> None:
        """`adapters` holds None for each slot that `build(slot, seed)` has yet to fill."""
        first = adapters[0]
        assert first is not None
        self._source, self._seed = source, source.settings.seed
        self._build = build if first.can_be_built_again else None
        self._slots = [None if adapter is None else self._copy(adapter, self._seed) for adapter in adapters]
        self._rows = first.rows
        self._is_batch = isinstance(first, BatchAdapter)
        self._count = -(-source.settings.num_episodes // self._rows)
        self._walks: dict[int, Walk] = {}
        """By slot, if the envs have sequences of their own."""
        self._recording: Recording | None = None
        self._wears = first.wears
        self._needs_proof = not first.stays_fresh
        self._proofs = 0
        self._looked_once = False
        self.starts: Starts | None = None
        self.also_close: Callable[[], object] = lambda: None

    def __getitem__(self, slot: int) -> Adapter:
        copy = self._slots[slot]
        assert copy is not None
        return copy.adapter

    @property
    def can_build(self) -> bool:
        return self._build is not None

    def held(self) -> list[Copy]:
        return [copy for copy in self._slots if copy is not None]

    @contextmanager
    def ready(self, prepare: Prepare, checks: Checks, first: int) -> Iterator[None]:
        """Surrounds one evaluation, which begins with start number `first`."""
        self._prepare, self._checks = prepare, checks
        try:
            if self.starts is None:
                self.starts = self._find_starts(self._seed_of(first))
            yield
        finally:
            for copy in self.held():
                copy.release()

    def start(self, slot: int, number: int) -> tuple[Tree, object, Recording | None]:
        """Reset the slot's env. The first episode comes with a recording, which its steps should go through."""
        seed = self._seed_of(number)
        if self.starts is Starts.SEQUENCE:
            copy, (observation, info) = self._advance(slot, number)
        else:
            copy = self._ready(slot) if self._can_start(slot, seed) else self._renew(slot, seed)
            observation, info = copy.reset(seed)
        copy.has_played = True
        if self._recording is not None:
            return observation, info, None
        longest = LONGEST_RECORDING_OF_A_BATCH if self._is_batch else LONGEST_RECORDING
        self._recording = Recording(
            *(number, seed, copy.built_with, copy.resets - 1),
            *(trees.digest(observation), counters_of(copy.adapter.env), longest),
        )
        self._recorded_in = slot
        return observation, info, self._recording if self._build is not None and self._needs_proof else None

    def prove_reuse(self, steps: int) -> None:
        """After `steps` have been scored. Raises `StartOver` if they may have been played on worn envs."""
        recording, first_time, self._looked_once = self._recording, not self._looked_once, True
        if recording is None:
            return
        if self._build is None:
            if first_time and self._ready(self._recorded_in).start(recording.seed) != recording.start:
                self.starts = Starts.CHANCE
                self._checks.note(UNSEEDED)
            return
        alone_with_training = len(self._slots) == 1 and bool(self._source.off_limits) and not self._is_batch
        if first_time and (self.starts is Starts.SEQUENCE or alone_with_training):
            self._refuse_shared_world(recording, self._recorded_in)
        if self.starts is not Starts.RESET_SEED or self._wears or not self._needs_proof:
            return
        trusted = self._proofs >= REPLAYS_BEFORE_TRUST
        used = [(copy.resets, slot) for slot, copy in enumerate(self._slots) if copy and copy.has_played]
        alike = [each for each in used if trusted or not self._differs_by_seed(self._ready(each[1]), recording)]
        if not alike:
            return
        self._replay(most_reset := max(alike)[1], recording, max(SHORTEST_REPLAY, int(steps * REPLAYED_SHARE)))
        counters = {slot: counters_of(self[slot].env) for _, slot in alike if recording.counted}
        # Wear may follow anything that the env counts, so the copy that leads each count is held to it as well.
        leaders = {max(counters, key=lambda slot: counters[slot][at : at + 1]) for at in recording.counted}
        for slot in leaders - {most_reset} if self._needs_proof and not self._wears else ():
            self._replay(slot, recording)

    def compare_held_out_starts(self) -> None:
        """After the episodes, so that its resets shift nothing."""
        usual, span = self._source.settings.held_out_from, self._count * self._rows
        if usual is not None and self.starts is Starts.SEQUENCE:
            walks = dict.fromkeys(self._walks.values())
            skipped = [start for walk in walks for start in walk.starts[: walk.skipped]]
            played = [start for walk in walks for start in walk.starts[walk.skipped :]]
            held_out.compare_sequence(skipped, played, self._checks)
        elif usual is not None and self.starts is Starts.RESET_SEED:
            seeds = (range(first, first + span, self._rows) for first in (usual, self._seed))
            held_out.compare_seeds(self._ready(self._recorded_in), next(seeds), next(seeds), self._checks)

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.also_close)
            for copy in self.held():
                stack.callback(self._source.close, copy.adapter.env)

    def _seed_of(self, number: int) -> int:
        return self._seed + number % self._count * self._rows

    def _copy(self, adapter: Adapter, seed: int) -> Copy:
        return Copy(adapter, seed, self._source.reset_arguments)

    def _find_starts(self, trial_seed: int) -> Starts:
        source, copy = self._source, self._ready(0)
        if self._build is None:  # It cannot be rewound, so no trial reset may come before its episodes.
            return Starts.RESET_SEED
        if copy.adapter.ignores_seed and source.takes("seed"):
            return Starts.FACTORY_SEED
        first = TwoStarts(copy, trial_seed)
        follows = len({*first.observations}) == len({*first.infos}) == 1 and not copy.adapter.ignores_seed
        if source.leaves_seed_alone(env_follows_its_reset_seed=follows):
            if self._renew(0, self._seed).start(trial_seed) != first.observations[0]:
                raise Reopen(source, overrides_seed=True)
            self._renew(0, self._seed)
        if follows:
            if first.were_counted and self[0] is copy.adapter and not copy.adapter.stays_fresh:
                self._set_aside(copy)
            return Starts.RESET_SEED
        starts = find_starts(first, lambda seed: self._renew(0, seed), self._seed, source.takes("seed"))
        if starts is Starts.SEQUENCE and self._is_batch and first.rows_walk_in_step():
            suspects.refuse_rows_in_step(source, self[0], self._checks)
        elif starts is not Starts.RESET_SEED and source.takes("seed") and source.split and not source.must_split:
            raise Reopen(source, may_split=False)  # Only the factory can seed it, a whole round at a time.
        if starts is Starts.CHANCE or copy.adapter.ignores_seed:
            self._checks.note(UNSEEDED if starts is Starts.CHANCE else SEED_IS_FIXED)
        if starts is Starts.SEQUENCE:
            for slots in self._slots_that_start_alike(first):
                self._walks |= dict.fromkeys(slots, self._survey(slots))
        self._renew(0, self._seed)
        return starts

    def _slots_that_start_alike(self, first: TwoStarts) -> list[list[int]]:
        """A vector env's rows may be different tasks, or seeded differently. Each then has a sequence of its own."""
        groups = {first.observations[0]: [0]}
        for slot in range(1, len(self._slots)):
            start = self._unused(slot).start(first.seed) if self._source.split else first.observations[0]
            groups.setdefault(start, []).append(slot)
        return list(groups.values())

    def _survey(self, slots: list[int]) -> Walk:
        """If a copy is to give several starts, a new one shows what they should be."""
        numbers = [number for number in range(self._count) if number % len(self._slots) in slots]
        walk = Walk(numbers, skipped=0 if self._source.settings.held_out_from is None else len(numbers))
        if walk.skipped or len(numbers) > len(slots):
            walker = self._renew(slots[0], self._seed)
            for position in range(walk.skipped + len(numbers)):
                walk.starts.append(walker.start(self._seed_of(walk.number_at(position))))
                walk.counters.append(counters_of(walker.adapter.env))
        return walk

    def _set_aside(self, tried: Copy) -> None:
        """The first episode is recorded on a new env. The tried one takes the next slot, and is held to that."""
        if self._slots[1:2] == [None] and not self._source.split and not self._source.holds_some_rows:
            self._slots[:2] = None, tried
        self._renew(0, tried.built_with)

    def _advance(self, slot: int, number: int) -> tuple[Copy, tuple[Tree, object]]:
        """To the start that a new env gives at this number's position in its sequence."""
        copy, walk = self._slots[slot], self._walks[slot]
        position = walk.position_of(number)
        if copy is not None and 0 < copy.resets <= position < len(walk.starts) and not self._wears:
            start = self._reset_until(self._ready(slot), walk, position)
            is_as_new = counters_of(copy.adapter.env) == walk.counters[position]
            if is_as_new and trees.digest(start[0]) == walk.starts[position]:
                return copy, start
            self._wears = True  # Its steps move the sequence on, or are counted.
        copy = self._unused(slot)
        return copy, self._reset_until(copy, walk, position)

    def _reset_until(self, copy: Copy, walk: Walk, position: int) -> tuple[Tree, object]:
        while copy.resets < position:
            copy.reset(self._seed_of(walk.number_at(copy.resets)))
        return copy.reset(self._seed_of(walk.number_at(position)))

    def _unused(self, slot: int) -> Copy:
        copy = self._slots[slot]
        return self._ready(slot) if copy is not None and not copy.resets else self._renew(slot, self._seed)

    def _can_start(self, slot: int, seed: int) -> bool:
        copy, recording = self._slots[slot], self._recording
        if copy is None or self._build is None or self.starts is Starts.CHANCE:
            return copy is not None
        seed_matters = self._source.takes("seed") and (self.starts is Starts.FACTORY_SEED or not self._is_batch)
        built_for_another = seed_matters and copy.built_with != seed
        if self._wears or self.starts is Starts.FACTORY_SEED:
            return not copy.resets and not built_for_another
        if recording is None or not copy.resets:
            return not built_for_another
        if self._proofs >= REPLAYS_BEFORE_TRUST or not self._needs_proof:
            return True
        if seed_matters and not self._differs_by_seed(copy, recording):
            return not built_for_another  # A factory's seed may shape the env for good, which this one cannot show.
        self._proofs += REPLAYS_BEFORE_TRUST if self._is_batch else 1
        return self._replay(slot, recording)

    def _differs_by_seed(self, copy: Copy, recording: Recording) -> bool:
        return self._source.takes("seed") and copy.built_with != recording.built_with

    def _replay(self, slot: int, recording: Recording, steps: int | None = None) -> bool:
        copy = self._ready(slot)
        if recording.repeats_on(copy, steps):
            return True
        if self._differs_by_seed(copy, recording) and steps is None:
            self._wears = True
            return False
        draws = suspects.generators_after_reset(copy, recording.seed)
        if not recording.repeats_on(self._as_recorded(slot, recording)):  # Then it is noise, and not wear.
            self._refuse_shared_world(recording, slot)
            self._wears, self._needs_proof = not self._is_batch, False
            return self._is_batch
        if not self._source.takes("seed"):
            suspects.refuse_own_generator(draws, lambda: self._renew(slot, self._seed), recording.seed, self._checks)
        self._wears = True
        raise StartOver

    def _as_recorded(self, slot: int, recording: Recording) -> Copy:
        """A new env, in the state in which the recorded one was before its episode."""
        copy = self._renew(slot, recording.built_with)
        for position in range(recording.earlier_resets):
            copy.reset(self._seed_of(self._walks[slot].number_at(position) if self.starts is Starts.SEQUENCE else 0))
        return copy

    def _refuse_shared_world(self, recording: Recording, slot: int) -> None:
        if self._is_batch or not self._checks.wants("shared_world"):
            return
        if not self._source.settings.keep_envs and all(self._slots):  # One more would be over `num_envs`.
            if len(self._slots) == 1:
                return
            self._drop(slot - 1)
        other = self._new_copy(slot, self._seed + 1)
        try:
            suspects.refuse_shared_world(recording, lambda: self._as_recorded(slot, recording), other, self._checks)
        finally:
            other.release()
            self._source.close(other.adapter.env)

    def _ready(self, slot: int) -> Copy:
        copy = self._slots[slot]
        assert copy is not None
        return self._entered(copy)

    def _entered(self, copy: Copy) -> Copy:
        if copy.patches is None:
            copy.patches, copy.pulse = ExitStack(), self._checks.pulse
            self._prepare(copy.adapter.env, copy.patches)
            copy.adapter.enter(copy.patches, self._checks)
        return copy

    def _drop(self, slot: int) -> None:
        old, self._slots[slot] = self._slots[slot], None
        if old is not None:
            old.release()
            self._source.close(old.adapter.env)

    def _renew(self, slot: int, seed: int) -> Copy:
        self._drop(slot)
        if self.starts is Starts.RESET_SEED and self._is_batch and not self._wears:
            seed = self._seed
        copy = self._slots[slot] = self._new_copy(slot, seed)
        return copy

    def _new_copy(self, slot: int, seed: int) -> Copy:
        assert self._build is not None
        try:
            adapter = self._build(slot, seed)
        except Exception as error:
            self._refuse_second_instance(slot, seed, error)
            raise
        if any(adapter.core is copy.adapter.core for copy in self._slots[:2] if copy is not None):
            raise EvalError(
                "The env factory returned the same env twice. Build a new one in it, or pass the env itself."
            )
        return self._entered(self._copy(adapter, seed))

    def _refuse_second_instance(self, slot: int, seed: int, error: Exception) -> None:
        """If the same build works once our other envs are closed."""
        assert self._build is not None
        if not self.held():
            return
        self.close()
        self._slots = [None] * len(self._slots)
        with suppress(Exception):
            self._slots[slot] = self._copy(self._build(slot, seed), seed)
        if self.held():
            raise suspects.one_instance(error) from error
