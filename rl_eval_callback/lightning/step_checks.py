"""Compare the steps that training takes in its env with what we would have done in its place."""

from collections import deque
from collections.abc import Callable
from typing import Any

from rl_eval_callback.checks.acts_as_training import SameInput, expected_for
from rl_eval_callback.checks.clipping import Clipping
from rl_eval_callback.checks.loop_actions import Repeating, Stretching
from rl_eval_callback.checks.recording import Expected, Record, Recorder
from rl_eval_callback.checks.same_action import SameAction
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.lightning.survey import Survey
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.policies.trying import Lessons
from rl_eval_callback.rollout.observers import OutOfBounds
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, patched
from rl_eval_callback.support.generators import Generator
from rl_eval_callback.support.libraries import integration_of
from rl_eval_callback.support.trees import Tree

_TRIALS_OF_A_LOOK = 32
_LONGEST_WAIT_IN_DOUBT = 1024
"""How many env steps to wait for a policy that mostly explores to act again."""


class StepChecks:
    """Runs `acts_as_training`, `clipping` and `loop_actions` on the steps that the `Listener` sees of one env."""

    def __init__(self, view: ModuleView, env: Env, is_audible: Callable[[], bool]) -> None:
        self._view, self._settings, self.env, self._is_audible = view, view.config.settings, env, is_audible
        self._heard = integration_of(env).heard(env)
        """A translator, for an env that does not have Gymnasium's API."""
        env = self._heard or env
        self._rows = batch_size(env)
        space: Any = row_action_space(env, self._rows) if self._rows else getattr(env, "action_space", None)
        is_bounded = OutOfBounds.applies_to(space)
        self.clipping = Clipping(space) if is_bounded and self._settings.clip_actions is None else None
        self._stretching = Stretching(space) if is_bounded else None
        self._hears_layers = not {"acts_as_training", "clipping", "loop_actions"} <= set(self._settings.skip_checks)
        self._space = space
        self._same_action: SameAction | None = None
        self._same_input = SameInput()
        self._repeating, self._lessons = Repeating(), Lessons()
        self._recorder: Recorder | None = None
        self._history: deque[Tree] = deque(maxlen=self._settings.n_obs_steps or 1)
        """The latest observations of one episode."""
        self._before_update: Expected | None = None
        """What we made of the latest observation before training could update its statistics with it."""
        self._generators: list[Generator] | None = None
        """The generators that the module and its data hold, once this look has needed them."""
        self._steps_since_acting = 0
        self.leaves_bounds = False
        """Whether the latest evaluation's actions left the action space."""
        self.is_trying = False
        """Whether the policy is being called by us."""
        self.refusals: dict[str, str] = {}
        """The messages that have not been reported yet, by the check's name."""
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
        can_settle = self._trials_left > 0 and self._steps_since_acting < _LONGEST_WAIT_IN_DOUBT
        return can_settle and self._same_input.is_open and self._same_input.mismatches > 0

    @property
    def is_deaf(self) -> bool:
        """Whether no first layer of the policy can be hooked."""
        return self._recorder is None or self._recorder.inputs.is_deaf

    @property
    def has_stopped_hearing(self) -> bool:
        return self._recorder is not None and not self._recorder.is_on

    def compared(self) -> dict[str, str | None]:
        """For the observations and the actions, why they could not be compared with training's; None if they were."""
        if self.is_deaf:
            return dict.fromkeys(("observations", "actions"), "we cannot hook the policy's first layer")
        actions = None if self._same_action and self._same_action.has_agreed else "we cannot take training's noise out"
        if self._same_action is None:
            actions = "the policy is compiled, samples, remembers, plans chunks or takes a mask"
        observations = None if self._same_input.has_matched else "no step showed what the policy gets"
        if observations and self._same_input.may_be_noisy:
            observations = "they differ from ours by what may be noise from outside torch"
        return {"observations": observations, "actions": actions}

    def begin_look(self) -> None:
        self._same_input.is_open, self._trials_left = True, _TRIALS_OF_A_LOOK

    def compare_actions_again(self) -> None:
        """Start the comparison of actions anew. An untrained policy's are often too small to show a difference."""
        if self._same_action is not None:
            self._same_action.reopen()
        if self._stretching is not None and not self._stretching.is_open:
            self._stretching.reopen()

    def end_batch(self) -> None:
        if self._recorder is not None:
            self._recorder.end_batch()

    def end_look(self) -> None:
        self._history.clear()
        self._before_update, self._generators, self._repeating = None, None, Repeating()
        self.stop_hearing()

    def stop_hearing(self) -> None:
        """Unhook the layers until the next observation."""
        if self._recorder is not None:
            self._recorder.stop()

    def on_step_of_another_env(self) -> None:
        if self._recorder is not None:
            self._recorder.inputs.other_steps += 1

    def on_observation(self, result: Any) -> None:
        """Begin a step. `result` is what the env's `reset` or `step` returned."""
        result = self._heard.result(result) if self._heard else result
        has_info = isinstance(result, tuple) and len(result) > 1 and isinstance(result[-1], dict | list | tuple)
        is_step = has_info and len(result) >= 4
        if self._settings.n_obs_steps and (not is_step or trees.flat_values(result[2:-1]).any()):
            self._history.clear()
        self._history.append(trees.copied(result[0] if has_info else result))
        self._before_update = None
        if self._recorder is None:
            self._recorder = self._new_recorder()
        elif self.is_in_doubt:
            self._before_update = self._expect()
        if self.wants_more:
            self._recorder.begin_step(self._wants_a_record(), self.is_in_doubt)
            if self.is_in_doubt:
                self._recorder.inputs.watch(self._held_generators())
        else:
            self._recorder.stop()

    def on_action(self, action: Tree) -> bool:
        """End a step. Returns whether the policy chose the action, and not a warm-up or a random exploration."""
        acts, ours, action = False, None, self._heard.action(action) if self._heard else action
        if self._recorder is not None:
            record = self._recorder.end_step(action)
            acts = self.is_deaf or bool(record.acting_calls)
            self._steps_since_acting = 0 if acts else self._steps_since_acting + 1
            self._same_input.is_open &= not self.is_deaf
            if acts and len(self._history) == self._history.maxlen:
                ours = self._compare_with_ours(record)
            if not self.has_stopped_hearing:
                self._compare_actions(action, ours, acts)
        if self.clipping is not None:
            self.clipping.add(action, ours and ours.action)
            self._note("clipping", self.clipping.refusal())
        return acts

    def _held_generators(self) -> list[Generator]:
        """The generators that the module and its data hold, without those of an env."""
        if self._generators is None:
            self._generators = Survey({"": (self._view.module, *self._view.data())}).generators
        return self._generators

    def _new_recorder(self) -> Recorder:
        view, ours = self._view, self._expect() if self._hears_layers else Expected({}, None)
        recorder = Recorder(ours, view.module, view.compiled_wrappers(), self._is_audible)
        if recorder.can_follow and ours.action is not None and "loop_actions" not in self._settings.skip_checks:
            self._same_action = SameAction(self._space, self._rows or 1, ours.action.size)
        return recorder

    def _compare_with_ours(self, record: Record) -> Expected | None:
        """Run the open comparisons on one step. Returns our own answer, if any of them needed it."""
        ours, inputs, actions = None, self._same_input, self._same_action
        if self._trials_left > 0 and self._wants_our_answer():
            self._trials_left -= 1
            ours = self._expect()
            if inputs.is_open:
                self._note("acts_as_training", inputs.compare(record, ours, self._before_update, self._history[-1]))
        if actions is not None and actions.is_open:
            actions.add(record.exits, record.action)
            if actions.wants_our_answer:
                self._note("loop_actions", actions.compare(ours := ours or self._expect()))
        return ours

    def _wants_a_record(self) -> bool:
        return self._same_action is not None and self._same_action.is_open

    def _wants_our_answer(self) -> bool:
        can_tell = self._trials_left > 0 and not self.is_deaf
        may_stretch = can_tell and self._stretching is not None and self._stretching.is_open
        return self._same_input.is_open or self.wants_our_actions or may_stretch

    def _expect(self) -> Expected:
        lacking = (self._history.maxlen or 1) - len(self._history)
        history = [self._history[0]] * lacking + list(self._history)
        env, follows = self._heard or self.env, bool(self._same_action and self._same_action.is_in_doubt)
        try:
            with patched(self, "is_trying", True):
                return expected_for(self._view.agent(), self._settings, env, history, self._lessons, follows)
        except Exception:  # The policy is meant for the evaluation env's observations, and these are others.
            return Expected({}, None)

    def _compare_actions(self, action: Tree, ours: Expected | None, acts: bool) -> None:
        if not self._settings.n_action_steps:
            self._note("loop_actions", self._repeating.add(action, acts))
        if ours is not None and self._stretching is not None and self._stretching.is_open:
            self._note("loop_actions", self._stretching.add(action, ours.action))

    def _note(self, check: str, refusal: str | None) -> None:
        if refusal is not None:
            self.refusals[check] = refusal
