"""Hold the steps that training takes in its env against what we would have done in its place."""

from collections import deque
from collections.abc import Callable
from typing import Any

from rl_eval_callback.checks.acts_as_training import Expected, LayerListener, expected_for
from rl_eval_callback.checks.clipping import Clipping
from rl_eval_callback.checks.loop_actions import Repeating, Stretching
from rl_eval_callback.checks.noiseless import Exit
from rl_eval_callback.checks.recorder import Recorder
from rl_eval_callback.checks.same_action import SameAction
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.policies.trying import Lessons
from rl_eval_callback.rollout.observers import OutOfBounds
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, patched
from rl_eval_callback.support.trees import Tree

_TRIALS_OF_A_LOOK = 32
_LONGEST_WAIT_IN_DOUBT = 1024
"""In env steps, for a policy that mostly explores to act again."""


class StepChecks:
    """Runs `acts_as_training`, `clipping` and `loop_actions` on what the `Listener` hears of one env."""

    def __init__(self, view: ModuleView, env: Env, is_audible: Callable[[], bool]) -> None:
        self._view, self._settings, self.env, self._is_audible = view, view.config.settings, env, is_audible
        self._rows = batch_size(env)
        space: Any = row_action_space(env, self._rows) if self._rows else getattr(env, "action_space", None)
        is_bounded = OutOfBounds.applies_to(space)
        self.clipping = Clipping(space) if is_bounded and self._settings.clip_actions is None else None
        self._stretching = Stretching(space) if is_bounded else None
        self._hears_layers = not {"acts_as_training", "clipping", "loop_actions"} <= set(self._settings.skip_checks)
        self._space = space
        self._same_action: SameAction | None = None
        self._recorder: Recorder | None = None
        self._repeating, self._lessons = Repeating(), Lessons()
        self.layers: LayerListener | None = None
        self._history: deque[Tree] = deque(maxlen=self._settings.n_obs_steps or 1)
        """The latest observations of one episode."""
        self._before_update: Expected | None = None
        """What we made of the latest observation before training could update its statistics with it."""
        self._steps_since_acting = 0
        self.leaves_bounds = False
        """Whether the latest evaluation's actions did."""
        self.has_matched = False
        """Whether the first layer was seen to get what we would give it."""
        self.is_trying = False
        """Whether the policy is being called by us."""
        self.refusals: dict[str, str] = {}
        """By the check's name."""
        self.begin_look()

    @property
    def wants_more(self) -> bool:
        return self._wants_our_answer() or self._repeating.is_open or self._wants_a_record()

    @property
    def wants_our_actions(self) -> bool:
        return self.leaves_bounds and self.clipping is not None and not self.clipping.explains_our_actions

    @property
    def is_in_doubt(self) -> bool:
        """Whether a mismatch has been seen, and more steps may settle it."""
        can_settle = self._wants_match and self._trials_left > 0 and self._steps_since_acting < _LONGEST_WAIT_IN_DOUBT
        return can_settle and self.layers is not None and self.layers.is_in_doubt

    def compared(self) -> dict[str, str | None]:
        """For the observations and the actions, why they could not be held to training's; None if they were."""
        if self.layers is None or self.layers.is_deaf:
            return dict.fromkeys(("observations", "actions"), "we hear no first layer of the policy")
        actions = None if self._same_action and self._same_action.has_agreed else "we cannot take training's noise out"
        if self._same_action is None:
            actions = "the policy is compiled, samples, remembers, plans chunks or takes a mask"
        return {"observations": None if self.has_matched else "no step showed what the policy gets", "actions": actions}

    def begin_look(self) -> None:
        self._wants_match, self._trials_left = True, _TRIALS_OF_A_LOOK

    def compare_actions_again(self) -> None:
        """An untrained policy's actions are often too small to show a difference."""
        if self._same_action is not None:
            self._same_action.reopen()
        if self._stretching is not None and not self._stretching.is_open:
            self._stretching.reopen()

    def end_batch(self) -> None:
        if self._recorder is not None:
            self._recorder.end_batch()

    def end_look(self) -> None:
        self._history.clear()
        self._before_update, self._repeating = None, Repeating()
        self.stop_hearing()

    def stop_hearing(self) -> None:
        """Until the next observation."""
        if self._recorder is not None:
            self._recorder.close()
        if self.layers is not None:
            self.layers.switch(on=False)

    def on_observation(self, result: Any) -> None:
        """`result` is what the env's `reset` or `step` returned."""
        has_info = isinstance(result, tuple) and len(result) > 1 and isinstance(result[-1], dict | list | tuple)
        is_step = has_info and len(result) >= 4
        if self._settings.n_obs_steps and (not is_step or trees.flat_values(result[2:-1]).any()):
            self._history.clear()
        self._history.append(trees.copied(result[0] if has_info else result))
        self._before_update = None
        if self.layers is None:
            self._start_hearing()
        elif self.is_in_doubt:
            self._before_update = self._expect()
        assert self.layers is not None
        self.layers.switch(on=not self.layers.is_deaf and self.wants_more)
        if self._recorder is not None and (self._wants_a_record() or self.is_in_doubt):
            self._recorder.begin_step(from_observation=self.is_in_doubt)

    def on_action(self, action: Tree) -> bool:
        """Says whether the policy is taken to have chosen it, and not a warm-up or a random exploration."""
        layers, ours = self.layers, None
        exits = self._recorder.end_step(action) if self._recorder else []
        acts = layers is not None and (layers.is_deaf or bool(layers.acting_calls()))
        if layers is not None:
            self._steps_since_acting = 0 if acts else self._steps_since_acting + 1
            self._wants_match &= not layers.is_deaf
            has_history = len(self._history) == self._history.maxlen
            if acts and has_history and self._trials_left > 0 and self._wants_our_answer():
                self._trials_left -= 1
                ours = self._expect()
                if self._wants_match:
                    self._compare_inputs(layers, ours)
            if acts and has_history and self._wants_a_record():
                self._compare_without_noise(exits, action, ours)
            if layers.is_on:
                self._compare_actions(action, ours, acts)
        if self.clipping is not None:
            self.clipping.add(action, ours and ours.action)
            self._note("clipping", self.clipping.refusal())
        return acts

    def _start_hearing(self) -> None:
        view, ours = self._view, self._expect() if self._hears_layers else Expected({}, None)
        compiled = view.compiled_wrappers()
        self.layers = LayerListener(ours, view.module, compiled, self._is_audible)
        # A mode would have compiled code compiled again.
        if ours.inputs and compiled is None:
            sizes = {layer: output.numel() for layer, output in ours.outputs.items()}
            self._recorder = Recorder(sizes, 0 if ours.action is None else ours.action.size, self._is_audible)
            self.layers.without_noise = self._recorder.without_noise
            if ours.action is not None and "loop_actions" not in self._settings.skip_checks:
                self._same_action = SameAction(self._space, self._rows or 1, ours.action.size)

    def _wants_a_record(self) -> bool:
        return self._same_action is not None and self._same_action.is_open

    def _compare_without_noise(self, exits: list[Exit], action: Tree, ours: Expected | None) -> None:
        assert self._same_action is not None
        self._same_action.add(exits, action)
        if self._same_action.wants_our_answer and (ours := ours or self._expect()).action is not None:
            self._note("loop_actions", self._same_action.compare(ours.action, ours.outputs))

    def _wants_our_answer(self) -> bool:
        can_tell = self._trials_left > 0 and self.layers is not None and not self.layers.is_deaf
        may_stretch = can_tell and self._stretching is not None and self._stretching.is_open
        return self._wants_match or self.wants_our_actions or may_stretch

    def _expect(self) -> Expected:
        lacking = (self._history.maxlen or 1) - len(self._history)
        history = [self._history[0]] * lacking + list(self._history)
        try:
            with patched(self, "is_trying", True):
                return expected_for(self._view.agent(), self._settings, self.env, history, self._lessons)
        except Exception:  # The policy is meant for the evaluation env's observations, and these are others.
            return Expected({}, None)

    def _compare_inputs(self, layers: LayerListener, ours: Expected) -> None:
        if layers.matches(ours, self._before_update or ours):
            self._wants_match, self.has_matched = False, True
        elif not all(each.given for each in layers.acting_calls()):  # Noise without a centre has gone into it.
            self._wants_match = False
            layers.drop_doubt()
        elif self._before_update is not None or not layers.is_in_doubt:
            refusal = layers.note_mismatch(ours, self._history[-1])
            self._note("acts_as_training", refusal)
            self._wants_match = refusal is None

    def _compare_actions(self, action: Tree, ours: Expected | None, acts: bool) -> None:
        if not self._settings.n_action_steps:
            self._note("loop_actions", self._repeating.add(action, acts))
        if ours is not None and self._stretching is not None and self._stretching.is_open:
            self._note("loop_actions", self._stretching.add(action, ours.action))

    def _note(self, check: str, refusal: str | None) -> None:
        if refusal is not None:
            self.refusals[check] = refusal
