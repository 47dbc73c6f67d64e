"""Start each episode where a plain loop would, on an env that is as good as new.

Some envs "wear": they change as they are used, for example by getting harder. Each episode then needs a new env. Others
have a "sequence": each reset moves on to the next start, whatever its seed.

| File | Job |
|---|---|
| `probe` | Resets new envs before the first episode, and gives frozen `facts` |
| `strategies` | Start an episode by its seed, by building an env, or by the env's `sequence`. The facts choose one. |
| `audit` | Replays a recorded episode on used envs, and makes the facts more cautious where that fails |
| `draws` | Tells the audit whether the scored steps have drawn from the global generators |
| `factory_seeds` | Tells the audit whether envs that are built with different seeds are alike |
| `witness` | Builds a new env between evaluations, to see whether the kept ones are out of date |

Wear that shows in an env's attributes is also caught at each reset, by `envs/leftovers.py`.
A revision of the facts that spoils the episodes so far raises `StartOver`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rl_eval_callback.envs.adapter import Adapter
from rl_eval_callback.envs.replay import Recording
from rl_eval_callback.envs.slots import Prepare, Slots
from rl_eval_callback.envs.starts.audit import Audit
from rl_eval_callback.envs.starts.draws import StepDraws
from rl_eval_callback.envs.starts.evidence import Judge
from rl_eval_callback.envs.starts.facts import Facts, Starts
from rl_eval_callback.envs.starts.probe import probe
from rl_eval_callback.envs.starts.strategies import ByBuilding, BySeed, BySequence, Started, Strategy
from rl_eval_callback.errors import Checks
from rl_eval_callback.support.trees import Tree

_HELD_OUT_STARTS_TO_COMPARE = 6
_NOT_HELD_OUT = (
    "of the fit's evaluations, so this score is not held out. Give the env or `reset_options` others for it."
)


class Starter:
    """Starts the episodes of one task, on the envs in its slots."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._audit: Audit | None = None
        self._strategy: Strategy | None = None
        self._numbers: set[int] = set()
        """The numbers of the starts in this evaluation."""
        self._early: dict[tuple[int, int], Started] = {}
        """The starts that were made before they were asked for, by slot and number."""
        self.draws: StepDraws | None = None
        """What single envs must report their steps to, if those may yet turn out to draw from the global generators."""

    def __getitem__(self, slot: int) -> Adapter:
        copy = self.slots.copies[slot]
        assert copy is not None
        return copy.adapter

    @property
    def audit(self) -> Audit:
        assert self._audit is not None
        return self._audit

    @property
    def facts(self) -> Facts:
        return self.audit.facts

    @contextmanager
    def ready(self, prepare: Prepare, checks: Checks, judge: Judge, first: int) -> Iterator[None]:
        """Keep the envs prepared for one evaluation, which begins with start number `first`."""
        self._numbers, self._early = set(), {}
        with self.slots.in_use(prepare, checks):
            self._audit = self._audit or Audit(self.slots, self._probe(judge, first), judge)
            self._audit.before_play()
            self.draws = StepDraws(self.facts.may_draw_unseen) if self._may_yet_draw() else None
            yield

    def start(self, slot: int, number: int) -> tuple[Tree, object, Recording | None]:
        """Reset the slot's env. The first episode comes with a recording, which its steps should go through."""
        audit, started = self.audit, self._early.pop((slot, number), None)
        if self.draws is not None:
            audit.judge_draws(self.draws)
        audit.end_episode(slot)
        audit.try_putting_back(slot)
        audit.compare_seeds(slot, seed := self.slots.seed_of(number))
        audit.seeds.begin_episode(slot, seed)
        while started is None and (started := self._update_strategy().start(slot, number)) is None:
            audit.give_up_shortcut()
        copy, observation, info = started
        copy.plays, copy.is_stepped = copy.plays + 1, True
        self._numbers.add(number)
        if audit.recording is not None:
            return observation, info, None
        recording = audit.record(slot, seed, copy, observation)
        return observation, info, recording if self.slots.can_build and not self.slots.stays_fresh else None

    def finish(self, steps: int) -> None:
        """Audit the envs after `steps` scored steps. Raises `StartOver` if a plain loop may have played otherwise."""
        if self.draws is not None:
            self.audit.judge_draws(self.draws)
        self.audit.after_play(steps, self._numbers)
        if (usual_seed := self.slots.source.settings.held_out_from) is not None:
            self._compare_held_out_starts(usual_seed)

    def _may_yet_draw(self) -> bool:
        slots = self.slots
        if not slots.can_build or slots.is_batch or self.facts.draws_globally:
            return False
        return any(copy.adapter.may_draw_globally for copy in slots.held())

    def _probe(self, judge: Judge, first: int) -> Facts:
        slots = self.slots
        facts = probe(slots, slots.seed_of(first), judge)
        if slots.can_build or slots.is_batch:
            return facts
        # It may make its spaces as it resets, and cannot be rewound. So its first episode starts now.
        copy = slots.make_ready(slot := first % len(slots.copies))
        self._early[slot, first] = Started(copy, *copy.reset(slots.seed_of(first)))
        observation_space, action_space = copy.adapter.spaces()
        return replace(facts, observation_space=observation_space, action_space=action_space)

    def _update_strategy(self) -> Strategy:
        slots, audit, facts = self.slots, self.audit, self.audit.facts
        if self._strategy is None or self._strategy.facts is not facts:
            if audit.sequence is not None:
                self._strategy = BySequence(slots, facts, audit.sequence, lambda: audit.recording is None)
            elif facts.starts is Starts.FACTORY_SEED or (facts.starts is Starts.RESET_SEED and facts.wears):
                self._strategy = ByBuilding(slots, facts)
            else:
                self._strategy = BySeed(slots, facts, audit.admit)
        return self._strategy

    def _compare_held_out_starts(self, usual_seed: int) -> None:
        """Leave a note if held-out starts repeat the usual ones. It resets envs, so it follows the episodes."""
        slots, audit = self.slots, self.audit
        if audit.sequence is not None:
            seen, count = audit.sequence.seen_before()
            if seen:
                slots.checks.note(f"{seen} of the {count} held-out starts are also those {_NOT_HELD_OUT}")
        elif audit.facts.starts is Starts.RESET_SEED and audit.recording is not None:
            copy = slots.make_ready(audit.recording.slot)
            seeds = map(slots.seed_of, range(min(slots.start_count, _HELD_OUT_STARTS_TO_COMPARE)))
            if all(copy.start(seed) == copy.start(seed - slots.seed + usual_seed) for seed in seeds):
                slots.checks.note(f"The held-out seeds give the same starts as those {_NOT_HELD_OUT}")
