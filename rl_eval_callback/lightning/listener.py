"""Listen to training's first steps, and again now and then, to compare the evaluation with how training really acts.

To listen is to hook `step` and `reset` of the envs that the module holds, and the policy's layers. A look is one spell
of listening: it begins after a batch, and lasts for some env steps. Looks grow rarer, and between them nothing is
hooked.
"""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from rl_eval_callback.checks.clipping import UNDECIDED
from rl_eval_callback.checks.recording.batch_statistics import BatchRecorder, Statistics
from rl_eval_callback.checks.summary import what_was_compared
from rl_eval_callback.checks.wrappers import MethodHook
from rl_eval_callback.envs.layers import cores
from rl_eval_callback.envs.opening import IS_TRAININGS
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks
from rl_eval_callback.lightning import survey
from rl_eval_callback.lightning.step_checks import StepChecks
from rl_eval_callback.lightning.training_tasks import TrainingTasks
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.support.foreign import Env, is_env
from rl_eval_callback.support.trees import Tree

EARLY_BATCHES = 20
"""A check that fires within so many batches of the policy's first acting refuses. Later it only warns."""

_STEPS_OF_A_LOOK, _FEWEST_STEPS_OF_A_LOOK = 256, 32
_CHECKS_OF_STEPS = frozenset({"acts_as_training", "loop_actions", "separate_env", "training_task"})


class Listener:
    """Decides when to look, finds the env that training steps, and says whether a finding refuses or only warns."""

    def __init__(
        self, view: ModuleView, is_training: Callable[[], bool], is_inside_a_batch: Callable[[], bool]
    ) -> None:
        self._view, self._is_training, self._is_inside_a_batch = view, is_training, is_inside_a_batch
        self._patches = ExitStack()
        self._held: list[Env] = []
        self._played: set[int] = set()
        """The identities of those that an evaluation has stepped, since its factory returned one of them."""
        self._are_in_callbacks = False
        self._tasks = TrainingTasks(view)
        self._steps: StepChecks | None = None
        """The checks of the first env that training has stepped."""
        self._steps_left = 0
        """How many env steps this look still has."""
        self._batch: BatchRecorder | None = BatchRecorder(self._is_audible)
        """Records a training batch, in case the fit steps no env. None once that is done or is not needed."""
        self._has_followed_a_batch = self._has_summed_up = False
        self._steps_our_env = self._leaves_bounds = self._may_have_acted = self._waits_since_early = False
        # These count batches.
        self._batches = self._batches_without_acting = self._first_step = self._last_step = self._next_look = 0
        self._first_acting: int | None = None
        self._next_comparison = 2 * EARLY_BATCHES
        self.due: float = 0
        """The number of batches from which `after_batch` has something to do."""
        self.is_paused = False
        """Whether an evaluation is running, whose steps are not training's."""
        self.is_unheard = False
        """Whether listening will never tell if training clips: it steps no env that we have hooked, or it is over."""

    @property
    def clips(self) -> bool | None:
        return self._steps.clipping.clips if self._steps and self._steps.clipping else None

    @property
    def may_hear_at_once(self) -> bool:
        """Whether an env is hooked, whose next step would make it `due`."""
        return bool(self._steps_left and self._held)

    def note_bounds(self, were_left: bool) -> None:
        """Take in whether the latest evaluation's actions left the action space."""
        self._leaves_bounds, is_new = were_left, were_left and not self._leaves_bounds
        if self._steps is not None:
            self._steps.leaves_bounds = were_left
            if is_new and self._steps.wants_our_actions:  # That score may be wrong, so the next look cannot wait.
                self.due = self._next_look = 0

    def after_batch(self, batches: int, ours: Task | None, is_last: bool = False) -> Checks:
        """Judge what training has done so far, and begin a look if one is due.

        `ours` is the evaluation env's task, once that is known. An early finding raises `EvalError`, and a late one is
        among the notes of the result.
        """
        since = 0 if self._first_acting is None else batches - self._first_acting
        self._batches_without_acting += bool(since and self._steps_left and not self._may_have_acted)
        self._batches, self._may_have_acted = batches, False
        if self._steps is not None:
            self._steps.end_batch()
            if batches - self._last_step > EARLY_BATCHES:
                self._steps.stop_hearing()
        # In the background, a finding may have to wait for the first evaluation.
        is_early = self._waits_since_early or since - self._batches_without_acting <= EARLY_BATCHES
        self._waits_since_early = is_early and ours is None and self._has_findings()
        checks = Checks(self._view.config.settings.skip_checks, refuses=is_early)
        self._follow_a_batch(ours, checks, is_last)
        if ours is not None:
            self._judge(ours, checks, give_up=is_last or batches >= EARLY_BATCHES)
        if is_last and self._clipping_is_open():
            self.is_unheard = True
            if self._leaves_bounds:
                Checks(checks.skipped, False, checks.notes).fail("clipping", UNDECIDED)
        if batches >= self._next_look and not is_last:
            gap = batches // 10 if self._first_acting is None else since
            # Whether training clips shows only once its actions reach the bounds, which may be late.
            self._next_look = batches + max(1, gap // 8 if self._clipping_is_open() else gap)
            self._look()
        if ours is not None and (is_last or since >= EARLY_BATCHES or (self.is_unheard and self._steps is None)):
            self._sum_up()
        is_looking = self._steps_left and (self._steps is not None or not self.is_unheard)
        is_busy = is_looking or self._has_findings() or ours is None or batches < EARLY_BATCHES
        self.due = batches if is_busy else self._next_look
        return checks

    def close(self) -> None:
        """End this look."""
        self._patches.close()
        self._steps_left = 0
        if self._steps is not None:
            self._steps.end_look()

    def end(self) -> None:
        """Stop listening for good."""
        self.close()
        self._stop_following()

    def _stop_following(self) -> None:
        if self._batch is not None:
            self._batch.close()
            self._batch = None

    def _follow_a_batch(self, ours: Task | None, checks: Checks, is_last: bool) -> None:
        if (batch := self._batch) is None or not self._batches:
            return
        view = self._view
        self._has_followed_a_batch |= batch.follower is not None
        batch.close()
        is_wanted = checks.wants("unused_normalizer") and checks.wants("acts_as_training")
        if self._steps is not None or view.config.normalizer is not None or not is_wanted:
            self._stop_following()
        elif self._has_followed_a_batch and ours is not None:
            self._stop_following()
            self._tasks.judge_batch(batch.before, ours, checks)
        elif not self._has_followed_a_batch:
            if is_last or self._batches >= EARLY_BATCHES or view.is_compiled or view.compiled_wrappers() is not None:
                self._stop_following()
            else:
                batch.begin(Statistics())

    def _sum_up(self) -> None:
        if self._has_summed_up:
            return
        self._has_summed_up = True
        unheard = "we did not see training step an env"
        reasons: dict[str, str | None] = dict.fromkeys(("observations", "actions", "env"), unheard)
        if self._steps is not None:
            reasons = self._steps.compared() | {"env": self._tasks.why_not_compared}
        rank_zero_info(what_was_compared(reasons, self._view.config.settings.skip_checks, self._tasks.meant))

    def _has_findings(self) -> bool:
        return self._steps_our_env or bool(self._steps and self._steps.refusals)

    def _clipping_is_open(self) -> bool:
        return bool(self._steps and self._steps.clipping) and self.clips is None

    def _wants_steps(self) -> bool:
        """Whether any check needs training's steps. Whether to clip is learned from them too."""
        settings = self._view.config.settings
        may_clip = settings.clip_actions is None and (self._steps is None or self._steps.clipping is not None)
        return may_clip or not _CHECKS_OF_STEPS.issubset(settings.skip_checks)

    def _look(self) -> None:
        if self._steps is not None:
            self._steps.begin_look()
            if self._batches >= self._next_comparison:
                self._steps.compare_actions_again()
                self._next_comparison = 2 * self._batches
            if self._steps_left:
                self._steps_left = _STEPS_OF_A_LOOK
                return
        self.close()
        if self._view.is_compiled or not self._wants_steps():  # A compiled step would take our stand-ins in.
            return
        self._steps_left = _STEPS_OF_A_LOOK
        if self._steps is None:
            found = self._view.held_envs(through_code=True)
            self._are_in_callbacks = not found
            self._held = [env for _, env in found or survey.held_envs(*self._view.trainer.callbacks)]
        else:
            self._tasks.listen(self._patches)
        for env in self._held:
            on_observation = partial(self._on_observation, env)
            MethodHook(env, "step", partial(self._on_action, env), on_observation).install(self._patches)
            MethodHook(env, "reset", lambda _: None, on_observation).install(self._patches)

    def _is_audible(self) -> bool:
        """Whether the code that runs now is training's own, and no call of ours."""
        return not self.is_paused and not (self._steps and self._steps.is_trying) and self._is_training()

    def _on_observation(self, env: Env, result: Any) -> None:
        if self._steps is not None and env is self._steps.env and self._steps_left and self._is_audible():
            self._steps.on_observation(result)

    def _on_action(self, env: Env, action: Tree) -> None:
        if self.is_paused and not cores(env) & self._view.training.cores:
            self._played.add(id(env))
        if not self._is_audible() or not self._steps_left or (steps := self._note_stepped(env)) is None:
            return
        self._last_step, acts = self._batches, steps.on_action(action)
        self._may_have_acted |= acts or steps.has_stopped_hearing
        if acts and self._first_acting is None:
            self._first_acting, self._next_look = self._batches, self._batches + 1
        if not steps.is_in_doubt:
            self._steps_left -= 1
        has_heard_enough = not steps.wants_more and _STEPS_OF_A_LOOK - self._steps_left > _FEWEST_STEPS_OF_A_LOOK
        if has_heard_enough or not self._steps_left:
            self.close()
        self.due = 0

    def _note_stepped(self, env: Env) -> StepChecks | None:
        """Take in that training has stepped this env, and return the checks of its steps if it has any.

        An env that training steps is training's, whatever it is called. Only the first such env is checked.
        """
        is_played = id(env) in self._played
        if self._steps is not None and env is self._steps.env and not is_played:
            return self._steps
        if self._are_in_callbacks and not _is_collecting():
            return None
        given = self._view.config.env
        if is_played or (is_env(given) and cores(env) & cores(given)):
            if self._is_inside_a_batch():
                self._steps_our_env, self.due = True, 0
            return None
        self._tasks.add(env, self._patches)
        if self._steps is not None:
            self._steps.on_step_of_another_env()
            return None
        self._stop_following()
        self._steps = StepChecks(self._view, env, self._is_audible)
        self._steps.leaves_bounds, self._first_step, self.is_unheard = self._leaves_bounds, self._batches, False
        return self._steps

    def _judge(self, ours: Task, checks: Checks, give_up: bool) -> None:
        if self._steps_our_env:
            self._steps_our_env = False
            checks.fail("separate_env", IS_TRAININGS, always_refuses=True)
        if self._steps is None:
            if give_up and not self.is_unheard:
                self.is_unheard = True
                self._tasks.judge_unheard(ours, checks)
            return
        refusals, self._steps.refusals = self._steps.refusals, {}
        self._tasks.judge(ours, checks, is_early=self._batches - self._first_step <= EARLY_BATCHES)
        for name, message in refusals.items():
            if checks.wants(name) and not self._may_be_in_our_wrappers(name, ours):
                checks.fail(name, message)

    def _may_be_in_our_wrappers(self, check: str, ours: Task) -> bool:
        """Whether a wrapper that only the evaluation env has may do what training does in its loop."""
        return any(each.observes or check != "acts_as_training" for each in self._tasks.find_extra_wrappers(ours))


def _is_collecting() -> bool:
    """Whether a callback steps its env before training on a batch. One that evaluates or films does so afterwards."""
    hooks = ("on_train_batch_start", "on_train_epoch_start")
    return any(frame.f_code.co_name in hooks for frame, _ in traceback.walk_stack(None))
