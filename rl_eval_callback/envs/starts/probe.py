"""Find the facts about an env, by resetting new copies of it. The probe takes no step."""

from dataclasses import replace

from rl_eval_callback.envs.layers import remote_envs
from rl_eval_callback.envs.slots import Slots
from rl_eval_callback.envs.starts.evidence import Judge
from rl_eval_callback.envs.starts.facts import Facts, Starts
from rl_eval_callback.envs.starts.resets import Resets

UNSEEDED = (
    "The env ignores its reset seed, so evaluations do not share start states and their scores are noisier. Seed it "
    "in `reset`, or pass a factory that has a `seed` parameter."
)
SEED_IS_FIXED = (
    "The env ignores its reset seed, so the `seed` setting does not choose its start states. Pass a factory that has a "
    "`seed` parameter without a default."
)


def probe(slots: Slots, seed: int, judge: Judge) -> Facts:
    """Find the facts by resets with this seed. Raises `StartOver` if the envs have to be built in another way."""
    source, adapter = slots.source, slots.make_ready(0).adapter
    if not slots.can_build:  # It cannot be rewound, so no trial reset may come before its episodes.
        return Facts(Starts.RESET_SEED, *adapter.spaces())
    if adapter.ignores_seed and source.takes("seed"):
        return Facts(Starts.FACTORY_SEED, *adapter.spaces(), wears=adapter.wears)
    first = Resets(slots.make_ready(0), seed)
    facts = Facts(Starts.RESET_SEED, *adapter.spaces(), wears=adapter.wears)
    follows_seed = first.look_alike and not first.draws and not adapter.ignores_seed
    if source.leaves_seed_alone(follows_seed) and slots.renew(0, slots.seed).start(seed) != first.observations[0]:
        slots.reopen("The factory's default seed builds another env each time.", overrides_seed=True)
    resets = first
    if not follows_seed or first.leave_a_trace:
        resets = Resets(slots.renew(0, slots.seed), seed)
        facts = replace(facts, counts_resets=first.leave_a_trace and first.leave_the_trace_of(resets))
    if not follows_seed:
        facts = _probe_starts(first, resets, slots, facts)
        _require_own_starts_for_rows(first, slots, facts, judge)
    may_count = facts.counts_resets or remote_envs(adapter.env) is not None  # There we see no attributes.
    if facts.starts is Starts.RESET_SEED and may_count and _probe_late_sequence(resets, slots):
        slots.split_if_possible()
        facts = replace(facts, starts=Starts.SEQUENCE)
    if facts.starts is Starts.CHANCE or adapter.ignores_seed:
        slots.checks.note(UNSEEDED if facts.starts is Starts.CHANCE else SEED_IS_FIXED)
    # The first episode is recorded on an env that is as good as new. A sequence builds its own.
    if slots.copies[0] is not first.copy and facts.starts is not Starts.SEQUENCE:
        slots.renew(0, slots.seed)
    elif facts.starts is Starts.RESET_SEED and slots.leftovers and len(slots.copies) == 1 < slots.start_count:
        first.copy.reset(seed + 1)  # No other new env will show which attributes only follow the seed.
    return facts


def _probe_starts(first: Resets, again: Resets, slots: Slots, facts: Facts) -> Facts:
    """Decide what starts an env whose two resets with one seed differ. What a second env repeats is no chance."""
    had_draws, first.draws = bool(first.draws), dict(first.draws.items() & again.draws.items())
    if had_draws and not first.draws and len({*first.observations, *again.observations}) == 1:
        starts = Starts.RESET_SEED  # Its unseeded generator does not show in its observations.
    elif first.observations[0] == first.observations[1] and first.infos != again.infos and not first.draws:
        starts = Starts.RESET_SEED  # Its info only tells the time.
    elif first.observations[0] != again.observations[0]:
        starts = Starts.CHANCE
    elif slots.source.takes("seed") and not first.walk_in_step_with(Resets(slots.renew(0, slots.seed + 1), first.seed)):
        starts = Starts.FACTORY_SEED
    else:
        starts = Starts.SEQUENCE if first.observations == again.observations else Starts.CHANCE
    return replace(facts, starts=starts, drawn_from=tuple(first.draws), info_repeats=first.infos == again.infos)


def _require_own_starts_for_rows(first: Resets, slots: Slots, facts: Facts, judge: Judge) -> None:
    source = slots.source
    if facts.starts is Starts.SEQUENCE and slots.is_batch and first.rows_walk_in_step():
        slots.split_if_possible()
        judge.rows_in_step(slots.checks)
    elif facts.starts is not Starts.RESET_SEED and source.takes("seed") and source.split and not source.must_split:
        slots.reopen("Only the factory can seed the env, a whole round at a time.", may_split=False)


def _probe_late_sequence(resets: Resets, slots: Slots) -> bool:
    """Reset once for each episode, and say whether that changes an env whose first two starts agree."""
    if slots.copies[0] is not resets.copy:
        resets = Resets(slots.renew(0, slots.seed), resets.seed)
    count = slots.held_out_resets + slots.start_count
    resets.go_on(count)
    if not (turns := resets.turns()):
        return False
    # What follows the factory's seed is a matter for that seed.
    again = Resets(slots.renew(0, slots.seed + slots.source.takes("seed")), resets.seed)
    again.go_on(count)
    return not turns.items().isdisjoint(again.turns().items())
