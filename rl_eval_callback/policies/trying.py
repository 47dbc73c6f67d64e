"""Try a policy out on a private copy. That ends in a plan, and in the evidence that the checks judge."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import nn

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies import freezing, memory
from rl_eval_callback.policies.action_spaces import Space
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.agent_copy import AgentCopy, prepare_original
from rl_eval_callback.policies.choosing import Chosen, choose_way
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.policies.copying.stand_ins import Needs, Overlooked
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.journal.records import names_of
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.plan import Plan
from rl_eval_callback.policies.resetting import Key, Resets
from rl_eval_callback.policies.rows import Apart, probe_rows_apart
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.support.foreign import Env


@dataclass
class Lessons:
    """What running the policy has shown, kept from one evaluation to the next."""

    needs: Needs = field(default_factory=Needs)
    resets: set[Key] = field(default_factory=set)
    """The objects whose `reset()` was needed."""
    reads_scratch: bool = False
    """Whether a call has needed something that an earlier one wrote."""


class Stage(NamedTuple):
    """Where a policy is to play."""

    reader: Reader
    space: Space
    is_normalized: bool
    """Whether the env applies the normalizer."""
    env: Env = None
    """One of the envs, if they are in this process."""


@dataclass(frozen=True)
class Evidence:
    """What was seen of a policy. Each text names some attributes, for a message."""

    trials: Trials
    """Of the final plan. More calls can be made, and none changes the plan."""
    resets: Resets
    rival: Convention | None = None
    """Another way to act that chooses other actions."""
    hasty_statistics: str | None = None
    """Those that are updated before the answer is made."""
    moved_statistics: str | None = None
    """Those of the normalizer that were updated only as it played."""
    memory: str | None = None
    """What no `reset()` blanks. It is empty if answers change although nothing in the copy does."""
    apart: Apart | None = None
    """Set if it was seen to have no memory and to mix no rows."""


def try_out(
    agent: Agent, stage: Stage, step: Step, isolation: Isolation, lessons: Lessons, stack: ExitStack
) -> Evidence:
    """The plan's copy lasts until the stack closes. Raises `EvalError` if the policy cannot be called or read."""
    while True:  # Each `Overlooked` adds to `lessons.needs`, and there are only so many attributes.
        with suppress(Overlooked), ExitStack() as attempt:
            evidence = _try_out(agent, stage, step, isolation, lessons, attempt)
            stack.enter_context(attempt.pop_all())
            return evidence


def _try_out(
    agent: Agent, stage: Stage, step: Step, isolation: Isolation, lessons: Lessons, stack: ExitStack
) -> Evidence:
    original = prepare_original(agent, isolation, lessons.needs, stage.env)

    def new_trials() -> Trials:
        copy = stack.enter_context(AgentCopy(agent, original))
        normalizer = None if stage.is_normalized else copy.agent.normalizer
        likeliest = copy.ways(stage.reader.deterministic)[0].conventions[0]
        return Trials(Plan(copy, normalizer, stage.reader, stage.space, likeliest), step)

    resets = Resets(new_trials, lessons.resets)
    trials, rival = _choose(resets.try_first(), resets)
    trials, hasty = freezing.freeze_normalizer(trials)
    on_read = None if lessons.reads_scratch else partial(setattr, lessons, "reads_scratch", True)
    apart = probe_rows_apart(trials, on_read)
    if leaks := apart is None and memory.probe_memory(trials):
        before = trials
        trials, inside = freezing.freeze_inside_policy(trials)
        hasty, leaks = hasty + inside, trials is before or memory.probe_memory(trials)
    # The outermost `reset()` may serve something else, and leave the memory to that of a part.
    while leaks and (more := resets.probe_spares(trials.copy, trials.state())):
        resets.needed.update(more)
        leaks = memory.probe_memory(trials := resets.given_to(trials))
    unblanked = names_of(trials.state()) if leaks else resets.probe_behind_faults()
    return Evidence(_try_own_eval_mode(trials), resets, rival, names_of(hasty) or None, memory=unblanked, apart=apart)


def _choose(trials: Trials, resets: Resets) -> Chosen:
    """A call may also need something that only `reset()` makes."""
    try:
        return choose_way(trials)
    except EvalError as error:
        if spare := resets.spare():
            with suppress(EvalError):
                chosen = choose_way(resets.given_to(trials, spare))
                resets.needed.update(spare)
                return chosen
        raise EvalError(" ".join([str(error), *(f"{fault}." for fault in resets.faults)])) from error.__cause__


def _try_own_eval_mode(trials: Trials) -> Trials:
    """An agent that is no module may have a `training` flag of its own. It is switched off if that ends the draws."""
    plan, owner, journal = trials.plan, trials.copy.agent.owner, trials.journal
    has_flag = not isinstance(owner, nn.Module) and getattr(owner, "__dict__", {}).get("training") is True
    if not (plan.draws and plan.reader.deterministic and has_flag):
        return trials
    journal.rewind()
    vars(owner)["training"] = False
    flag, answer = journal.note_changes(), trials.call()
    if answer.has_drawn:
        return trials
    journal.keep(flag)
    return trials.revised(answer, draws=False)
