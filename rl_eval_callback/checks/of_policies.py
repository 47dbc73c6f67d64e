"""Runs the checks of a policy. Each is a function from evidence to a finding, and configures nothing."""

from collections.abc import Callable, Iterator

from rl_eval_callback.actor import Step
from rl_eval_callback.checks import clipping, finite, memory, row_mixing, same_as_scored, sampling, two_ways
from rl_eval_callback.checks.unused_normalizer import unused_normalizer
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks, Finding
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act

Check = Callable[[Evidence], Finding | None]


class AllPolicyChecks:
    """Implements `PolicyChecks`."""

    def before_play(self, evidence: Evidence, task: Task, checks: Checks) -> Iterator[Finding]:
        means = evidence.trials.copy.agent.training.means
        in_order: list[tuple[str, Check]] = [
            ("two_ways_to_act", two_ways.two_ways),
            ("finite", finite.non_finite_weights),
            ("memory", self.of_memory),
            ("two_ways_to_act", sampling.sampling),
            ("row_mixing", row_mixing.row_mixing),
            ("unused_normalizer", lambda evidence: unused_normalizer(evidence.trials, task, means)),
        ]
        return filter(None, (check(evidence) for name, check in in_order if checks.wants(name)))

    def during_play(self, act: Act, evidence: Evidence, checks: Checks, locate: Callable[[Step], str]) -> Act:
        trials = evidence.trials
        if checks.wants("two_ways_to_act") and trials.plan.may_sample:
            act = sampling.with_second_draws(act, trials, checks.report)
        if checks.wants("finite") and finite.can_hide_nan(trials):
            act = finite.with_observations_checked(act, trials, checks.report, locate)
        return act

    def of_memory(self, evidence: Evidence) -> Finding | None:
        return memory.moving_statistics(evidence) or memory.unblanked_memory(evidence)

    ask = staticmethod(same_as_scored.first_answers)
    of_later_observations = staticmethod(row_mixing.later_row_mixing)
    of_on_step = staticmethod(memory.changed_from_outside)
    check_clipping = staticmethod(clipping.clipping_matters)
