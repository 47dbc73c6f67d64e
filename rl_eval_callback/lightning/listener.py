"""Listen to training's first steps, and again now and then, to hold the evaluation to how training really acts."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rl_eval_callback import trees
from rl_eval_callback.checks.acts_as_training import Expected, LayerListener, expected_for
from rl_eval_callback.checks.clipping import UNDECIDED, Clipping
from rl_eval_callback.checks.loop_actions import Repeating, Stretching
from rl_eval_callback.checks.wrappers import MethodHook
from rl_eval_callback.envs.layers import batch_size, cores
from rl_eval_callback.envs.opening import IS_TRAININGS
from rl_eval_callback.envs.task import Task
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.errors import Checks
from rl_eval_callback.foreign import Env, is_env
from rl_eval_callback.lightning.training_tasks import TrainingTasks
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.rollout.observers import OutOfBounds
from rl_eval_callback.trees import Tree

EARLY_BATCHES = 20
"""A check that fires within so many batches of the policy's first acting refuses. Later it only warns."""

_STEPS_OF_A_LOOK, _STEPS_AFTER_A_MATCH, _TRIALS_OF_A_LOOK = 256, 32, 32


class Listener:
    """A look begins after a batch and lasts some env steps. Looks grow rarer, and between them nothing is patched."""

    def __init__(
        self, view: ModuleView, is_training: Callable[[], bool], is_inside_a_batch: Callable[[], bool]
    ) -> None:
        self._view, self._settings = view, view.config.settings
        self._is_training, self._is_inside_a_batch = is_training, is_inside_a_batch
        self._patches = ExitStack()
        self._held: list[Env] = []
        self._env: Env = None
        self._tasks = TrainingTasks(view)
        self._layers: LayerListener | None = None
        self._bounds: Clipping | None = None
        self._stretching: Stretching | None = None
        self._next_stretching = 2 * EARLY_BATCHES
        self._repeating = Repeating()
        self._findings: dict[str, str] = {}
        self._history: deque[Tree] = deque(maxlen=self._settings.n_obs_steps or 1)
        """The latest observations of one episode."""
        self._before_update: Expected | None = None
        self._steps_left = self._trials_left = self._next_look = self._steps_since_acting = 0
        self._batches = self._batches_without_acting = self._first_step = self._last_step = 0
        self._first_acting: int | None = None
        self._wants_match = self._may_have_acted = self._waits_since_early = self._leaves_bounds = self._paused = False
        self.is_unheard = False
        """Whether listening will not tell if training clips: it steps no env that we can hear, or it is over."""
        self.due: float = 0
        """The number of batches after which `after_batch` next has something to do."""

    @property
    def clips(self) -> bool | None:
        return None if self._bounds is None else self._bounds.clips

    @property
    def leaves_bounds(self) -> bool:
        """Whether the latest evaluation's actions did."""
        return self._leaves_bounds

    @leaves_bounds.setter
    def leaves_bounds(self, leaves: bool) -> None:
        self._leaves_bounds, is_new = leaves, leaves and not self._leaves_bounds
        if is_new and self._wants_our_actions():  # That score may be wrong, so the next look cannot wait.
            self.due = self._next_look = 0

    def after_batch(self, batches: int, ours: Task | None, is_last: bool = False) -> Checks:
        """`ours` is the evaluation env's task, once that is known. Raises `EvalError`, or gives notes."""
        since = 0 if self._first_acting is None else batches - self._first_acting
        self._batches_without_acting += bool(since and self._steps_left and not self._may_have_acted)
        self._batches, self._may_have_acted = batches, False
        if self._layers is not None and batches - self._last_step > EARLY_BATCHES:
            self._layers.switch(on=False)
        # In the background, a finding may have to wait for the first evaluation.
        is_early = self._waits_since_early or since - self._batches_without_acting <= EARLY_BATCHES
        self._waits_since_early = is_early and ours is None and bool(self._findings)
        checks = Checks(self._settings.skip_checks, refuses=is_early)
        if ours is not None:
            self._judge(ours, checks, give_up=is_last or batches >= EARLY_BATCHES)
        if is_last and self._bounds is not None and self.clips is None:
            self.is_unheard = True
            if self.leaves_bounds:
                Checks(checks.skipped, False, checks.notes).fail("clipping", UNDECIDED)
        if batches >= self._next_look and not is_last:
            gap = batches // 10 if self._first_acting is None else since
            # Whether training clips shows only once its actions reach the bounds, which may be late.
            self._next_look = batches + max(1, gap // 8 if self._bounds is not None and self.clips is None else gap)
            self._look()
        waiting = self._env is None and (self.is_unheard or not self._steps_left)
        busy = (self._steps_left and not waiting) or self._findings or ours is None or batches < EARLY_BATCHES
        self.due = batches if busy else self._next_look
        return checks

    def pause(self, paused: bool) -> None:
        """While we evaluate."""
        self._paused = paused

    def close(self) -> None:
        self._patches.close()
        self._steps_left, self._before_update = 0, None
        self._history.clear()
        self._repeating = Repeating()
        if self._layers is not None:
            self._layers.switch(on=False)

    def _look(self) -> None:
        self._wants_match, self._trials_left = True, _TRIALS_OF_A_LOOK
        if self._stretching is not None and not self._stretching.is_open and self._batches >= self._next_stretching:
            self._stretching.reopen()  # An untrained policy's actions are often too small to show it.
            self._next_stretching = 2 * self._batches
        if self._env is not None and self._steps_left:
            self._steps_left = _STEPS_OF_A_LOOK
            return
        self.close()
        if self._view.is_compiled:  # Its graph would take our stand-ins in.
            return
        self._steps_left = _STEPS_OF_A_LOOK
        if self._env is None:
            self._held = self._view.envs_to_listen_to()
        else:
            self._tasks.listen(self._patches)
        for env in self._held:
            on_observation = partial(self._on_observation, env)
            MethodHook(env, "step", partial(self._on_action, env), on_observation).install(self._patches)
            MethodHook(env, "reset", lambda _: None, on_observation).install(self._patches)

    def _hears(self) -> bool:
        return not self._paused and self._is_training()

    def _on_observation(self, env: Env, result: Any) -> None:
        if env is not self._env or not self._steps_left or not self._hears():
            return
        has_info = isinstance(result, tuple) and len(result) > 1 and isinstance(result[-1], dict | list | tuple)
        if not has_info or len(result) < 4 or trees.flat_values(result[2:-1]).any():  # An episode may begin here.
            self._history.clear()
        self._history.append(trees.copied(result[0] if has_info else result))
        self._before_update = None
        if self._layers is None:
            view = self._view
            self._layers = LayerListener(self._expect(), view.module, view.compiled_wrappers(), self._hears)
        elif self._is_in_doubt():
            self._before_update = self._expect()
        self._layers.switch(on=not self._layers.is_deaf and self._wants_more())

    def _on_action(self, env: Env, action: Tree) -> None:
        if not self._hears() or not self._steps_left or (self._env is not env and not self._adopt(env)):
            return
        self._last_step, layers, ours = self._batches, self._layers, None
        if layers is not None:
            acts = layers.is_deaf or bool(layers.acting_calls())
            self._may_have_acted |= acts or not layers.is_on
            self._steps_since_acting = 0 if acts else self._steps_since_acting + 1
            if acts and self._first_acting is None:
                self._first_acting, self._next_look = self._batches, self._batches + 1
            self._wants_match &= not layers.is_deaf
            is_wanted = self._wants_match or self._wants_our_actions() or self._may_stretch()
            if acts and is_wanted and len(self._history) == self._history.maxlen and self._trials_left > 0:
                self._trials_left -= 1
                ours = self._expect()
                if self._wants_match:
                    self._compare(layers, ours)
            if layers.is_on:
                self._follow_action(action, ours, acts)
        if self._bounds is not None:
            self._bounds.add(action, ours and ours.action)
            if refusal := self._bounds.refusal():
                self._findings["clipping"] = refusal
        if not self._is_in_doubt():  # A policy that mostly explores may take long to act again.
            self._steps_left -= 1
        if not self._wants_more():
            self._steps_left = min(self._steps_left, _STEPS_AFTER_A_MATCH)
        if not self._steps_left:
            self.close()
        self.due = 0

    def _follow_action(self, action: Tree, ours: Expected | None, acts: bool) -> None:
        refusal = None if self._settings.n_action_steps else self._repeating.add(action, acts)
        if ours is not None and self._stretching is not None and self._stretching.is_open:
            refusal = refusal or self._stretching.add(action, ours.action)
        if refusal:
            self._findings["loop_actions"] = refusal

    def _adopt(self, env: Env) -> bool:
        """An env that training steps is training's, whatever it is called. We listen to the first."""
        given = self._view.config.env
        if is_env(given) and cores(env) & cores(given):
            if self._is_inside_a_batch():
                self._findings["separate_env"], self.due = IS_TRAININGS, 0
            return False
        self._tasks.add(env, self._patches)
        if self._env is not None:
            if self._layers is not None:
                self._layers.other_steps += 1
            return False
        self._env, self._first_step, self.is_unheard = env, self._batches, False
        space: Any = row_action_space(env, rows) if (rows := batch_size(env)) else getattr(env, "action_space", None)
        if self._settings.clip_actions is None and OutOfBounds.applies_to(space):
            self._bounds = Clipping(space)
        self._stretching = Stretching(space) if OutOfBounds.applies_to(space) else None
        return True

    def _is_in_doubt(self) -> bool:
        """Whether a mismatch has been seen, and more steps may settle it."""
        has_mismatch = self._layers is not None and self._layers.is_in_doubt
        is_recent = self._steps_since_acting < _STEPS_OF_A_LOOK * 4
        return has_mismatch and is_recent and self._wants_match and self._trials_left > 0

    def _padded_history(self) -> list[Tree]:
        return [self._history[0]] * ((self._history.maxlen or 1) - len(self._history)) + list(self._history)

    def _wants_more(self) -> bool:
        return self._wants_match or self._wants_our_actions() or self._may_stretch() or self._repeating.is_open

    def _may_stretch(self) -> bool:
        can_tell = self._trials_left > 0 and self._layers is not None and not self._layers.is_deaf
        return can_tell and self._stretching is not None and self._stretching.is_open

    def _wants_our_actions(self) -> bool:
        return self.leaves_bounds and self._bounds is not None and not self._bounds.explains_our_actions

    def _expect(self) -> Expected:
        self._paused = True
        try:
            return expected_for(self._view.agent(), self._settings, self._env, self._padded_history())
        except Exception:  # The policy is meant for the evaluation env's observations, and these are others.
            return Expected({}, None)
        finally:
            self._paused = False

    def _compare(self, layers: LayerListener, ours: Expected) -> None:
        if layers.matches(ours, self._before_update or ours):
            self._wants_match = False
            return
        is_comparable = self._before_update is not None or not layers.is_in_doubt
        if is_comparable and (refusal := layers.note_mismatch(ours, self._history[-1], batch_size(self._env) or 1)):
            self._findings["acts_as_training"], self._wants_match = refusal, False

    def _judge(self, ours: Task, checks: Checks, give_up: bool) -> None:
        findings, self._findings = self._findings, {}
        if "separate_env" in findings:
            checks.fail("separate_env", findings.pop("separate_env"), always_refuses=True)
        if self._env is None and give_up and not self.is_unheard:
            self.is_unheard = True
            self._tasks.judge_unheard(ours, checks)
        if self._env is None:
            return
        self._tasks.judge(ours, checks, is_early=self._batches - self._first_step <= EARLY_BATCHES)
        for name, message in findings.items():
            # A wrapper that only the evaluation env has may do what training does in its loop.
            if checks.wants(name) and not any(
                each.observes or name != "acts_as_training" for each in self._tasks.only_ours(ours)
            ):
                checks.fail(name, message)
