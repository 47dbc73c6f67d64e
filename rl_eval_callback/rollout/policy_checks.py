"""The interface to the checks of a policy. They import the core, so the core is handed them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks, Finding
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.rollout.checkpoint_sample import Answers, Questions
from rl_eval_callback.support.trees import Tree


class PolicyChecks(Protocol):
    """Judges the evidence. Nothing here changes the plan."""

    def before_play(self, evidence: Evidence, task: Task, checks: Checks) -> Iterator[Finding]:
        """Run the checks that are not skipped, and yield their findings."""

    def during_play(self, act: Act, evidence: Evidence, checks: Checks, locate: Callable[[Step], str]) -> Act:
        """Wrap `act` with the checks that run at every step."""

    def of_memory(self, evidence: Evidence) -> Finding | None: ...

    def of_later_observations(self, trials: Trials, batches: Sequence[Tree], is_suspect: bool) -> Finding | None: ...

    def of_on_step(self, played: Evidence, afterwards: Evidence) -> Finding | None: ...

    def check_clipping(self, repeats: Callable[[bool], bool], is_seeded: bool) -> Finding | str | None: ...

    def ask(self, trials: Trials, questions: Questions) -> Answers | None:
        """Call the policy on the questions. A checkpoint keeps the answers, to compare a rebuilt policy with."""
