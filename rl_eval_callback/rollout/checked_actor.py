"""The actor that the loop plays: a pipeline that is tried out on the first observations, and watched as it plays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rl_eval_callback.actor import Step
from rl_eval_callback.checks import finite, freezing, memory, row_mixing, sampling
from rl_eval_callback.checks.two_ways import choose_way
from rl_eval_callback.checks.unused_normalizer import check_unused_normalizer
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks, EvalError, StartOver, quote
from rl_eval_callback.policies import resetting
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.journal import Journal
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.tracing import Trace
from rl_eval_callback.policies.trials import Trials, agree
from rl_eval_callback.policies.windows import Act, Chunks, History
from rl_eval_callback.rollout.speed import Measurements, QuickestCall
from rl_eval_callback.rollout.speed.shortcuts import take_shortcuts
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.walking.structure import Structure

_CALLS_BETWEEN_LOOKS = 13


@dataclass
class Findings:
    """What playing has shown of the policy, kept from one evaluation to the next."""

    remembering: set[tuple[str, str]] = field(default_factory=set)
    """The path and the class of each object whose `reset()` was needed."""
    one_at_a_time: bool = False
    measurements: Measurements = field(default_factory=Measurements)


class CheckedActor:
    """Runs the checks of the policy at its first round, and goes on watching what each call changes."""

    def __init__(
        self, pipeline: Pipeline, envs: EnvBatch, task: Task, checks: Checks, findings: Findings, threads: int
    ) -> None:
        """`threads` is how many the policy may use, where that changes no bit."""
        self.pipeline, self._journal = pipeline, pipeline.journal
        self._envs, self._checks, self._findings, self._threads = envs, checks, findings, threads
        self._task = task
        self._trials: Trials | None = None
        self._calls = 0
        self._next_look = 0
        """The call at which to see again whether the scratch data changes an answer; 0 if there is none."""
        self.in_rounds = False
        """Whether a row that has finished must wait for the others, since the policy has a memory."""
        self.rows_at_once = 1 if findings.one_at_a_time else envs.rows
        self.steps_between_calls = pipeline.reader.n_action_steps or 1
        self.is_stateless = False
        """Whether a row's action is known to depend on that row's input alone."""

    def acting(self) -> Act:
        """What one loop calls at each step."""
        act: Act = self._act
        reader = self.pipeline.reader
        act = Chunks(act, reader.n_action_steps) if reader.n_action_steps else act
        return History(act, reader.n_obs_steps) if reader.n_obs_steps else act

    def begin_round(self, step: Step, seed: int) -> None:
        self._journal.before_call()
        if self._trials is None:
            with kept_generators(self.pipeline.generators):
                self._try_out(step)
            if self.in_rounds and self.pipeline.reader.unbatched and self.rows_at_once > 1:
                self._findings.one_at_a_time = True
                raise StartOver
        self._journal.rewind_all_but_user_logs()
        self.pipeline.seed(seed)
        try:
            self.pipeline.reset()
        except Exception as error:
            raise EvalError(f"The policy's `reset` raised {quote(error)}") from error
        self._journal.after_call()

    def _act(self, step: Step) -> Actions:
        self._calls += 1
        if self.pipeline.convention.takes_mask:
            step.mask = self._envs.masks(step)
        self._journal.before_call()
        try:
            if self._looks_closer or self._calls == self._next_look:
                actions = self._act_with_second_opinions(step)
            else:
                actions = self._call.act(step)
        except (EvalError, StartOver):
            raise
        except Exception as error:
            where = self._envs.locate(step, next(iter(step.playing)))
            raise EvalError(f"The policy, on the batch that holds {where}, raised {quote(error)}") from error
        if new := self._journal.after_call():
            self._on_new_state(new)
        return actions

    def finish(self) -> None:
        """For what changed where the journal does not look at every step."""
        self._journal.before_call()
        self._refuse_moved_statistics([each for each in self._journal.changes() if each not in self._journal.ours])

    def describe_policy(self) -> str:
        pipeline = self.pipeline
        group = f" on the {name!r} group" if (name := pipeline.convention.inputs.group) else ""
        resets = ", with `reset()` before each round" if pipeline.resets else ""
        return f"{pipeline.convention.description}{group}, taking {pipeline.reading.description}{resets}"

    def describe_normalizer(self) -> str:
        normalizer, inputs = self.pipeline.agent.normalizer, self.pipeline.convention.inputs
        if normalizer is None:
            return "none"
        if normalizer.live is not None and inputs.normalizer is None:
            return f"{normalizer.description}, frozen, which the policy applies itself"
        return f"{normalizer.description}, frozen"

    def _try_out(self, step: Step) -> None:
        pipeline, checks = self.pipeline, self._checks
        step.mask = self._envs.masks(step) if pipeline.may_take_mask else None
        trials = self._trials = Trials(pipeline, step, self._findings.remembering)
        draws = choose_way(trials, checks).draws
        self._checks_observations = checks.wants("finite") and finite.can_hide_nan(trials)
        if self._checks_observations:
            finite.check_weights(trials, checks)
        is_blankable = memory.check_memory(trials, checks)
        trials.remember([reset.owner for reset in pipeline.resets])
        self._checks_sampling = draws and pipeline.reader.deterministic and sampling.check_sampling(trials)
        self._check_rows(trials, draws)
        check_unused_normalizer(trials, self._task, checks)
        take_shortcuts(trials)
        if is_blankable:
            self._journal.user_logs.update(memory.user_logs(trials))
        self._looks_closer = self._checks_sampling or self._checks_observations
        self.in_rounds = pipeline.remembers or not is_blankable
        if not self.in_rounds and memory.unpinned(trials) and checks.wants("memory"):
            self._next_look = 2
        has_state = self.in_rounds or bool(memory.unpinned(trials)) or self._checks_sampling
        self.is_stateless = not has_state and not draws and checks.wants("row_mixing") and checks.wants("memory")
        self._call = self._quickest_call(trials, has_state)
        self._journal.rewind()
        self._journal.disclaim()
        self._journal.start_watching()

    def _check_rows(self, trials: Trials, draws: bool) -> None:
        looks = self._checks.wants("row_mixing")
        mixes = looks and not self.pipeline.reader.unbatched and row_mixing.mixes_rows(trials, draws)
        # An `Actor` is told each row's task and info, and may take the first row's for all at any later step.
        if mixes or not looks or isinstance(self.pipeline.convention, ExplicitActor):
            self._envs.require_one_task()
        if mixes:
            row_mixing.refuse_mixing(trials, self._checks)

    def _quickest_call(self, trials: Trials, has_state: bool) -> QuickestCall:
        pipeline, call = self.pipeline, QuickestCall(trials, self._findings.measurements, self._threads)
        if pipeline.reader.unbatched or pipeline.agent.is_on_accelerator:
            return call
        if not has_state:
            # An idle row of a batched env is stepped on, and its actions may move the others' generator.
            call.without_state(drops_rows=self.is_stateless and self._envs.independent)
        elif pipeline.remembers and self._envs.can_build:
            call.with_memory()
        return call

    def _act_with_second_opinions(self, step: Step) -> Actions:
        pipeline, trials = self.pipeline, self._trials
        assert trials is not None
        if self._checks_observations and finite.has_non_finite_observation(step):
            with Trace(self._journal, pipeline.adopt) as trace:
                self._aside(step, lambda: None)
            finite.check_observation(
                trials, self._checks, step, trace.choices, self._envs.locate(step, next(iter(step.playing)))
            )
        redrawn = self._aside(step, lambda: pipeline.seed(self._calls)) if self._checks_sampling else None
        blank = self._aside(step, self._journal.rewind) if self._calls == self._next_look else None
        actions = self._call.act(step)
        if redrawn is not None and not agree(redrawn, actions):
            raise sampling.samples(pipeline)
        if blank is not None:
            self._on_look(trials, agrees=agree(blank, actions))
        return actions

    def _aside(self, step: Step, prepare: Callable[[], None]) -> Actions:
        """A call that leaves the policy's state and the generators as they are."""
        pipeline, state = self.pipeline, self.pipeline.convention.state
        values = {place: place.read() for place in self._journal.ours}
        inside = (
            Journal(Structure({"": (state, *values.values())}, through_code=False)) if pipeline.remembers else Journal()
        )
        with kept_generators(pipeline.generators):
            prepare()
            actions: Actions = trees.copied(pipeline.act(replace(step, observation=trees.copied(step.observation))))
        inside.rewind(inside.changes())
        for place, value in values.items():
            place.write(value)
        pipeline.convention.state = state
        return actions

    def _on_look(self, trials: Trials, agrees: bool) -> None:
        state = memory.unpinned(trials)
        if agrees:
            gap = _CALLS_BETWEEN_LOOKS if memory.counts_calls(state) else self._calls
            self._next_look = self._calls + min(gap, self._calls)
            return
        self._journal.user_logs.clear()
        if trials.remember(resetting.owners_with_reset(self.pipeline.agent, state)):
            raise StartOver
        self._next_look = 0
        memory.refuse(trials, self._checks, state)

    def _on_new_state(self, places: list[Place]) -> None:
        """The policy has changed something that the trial calls left alone."""
        trials, owner = self._trials, self.pipeline.agent.owner
        assert trials is not None
        self._refuse_moved_statistics(places)
        if not self.pipeline.resets:
            self._journal.user_logs.update(filter(memory.may_be_users_log, places))
        if self.in_rounds:
            return
        self._call.give_up()
        if resetting.has_reset(owner):
            values = {place: place.read() for place in self._journal.ours}
            if resetting.blanks(trials, owner, places) and trials.remember([owner]):
                self._journal.user_logs.clear()
                raise StartOver
            for place in self._journal.ours:
                place.write(values.get(place, place.saved))
            self._journal.start_watching()
        self._next_look = self._calls + 1 if self._checks.wants("memory") else 0

    def _refuse_moved_statistics(self, places: list[Place]) -> None:
        trials = self._trials
        moved = [each for each in places if trials and freezing.is_normalizers(trials, each)]
        if any(isinstance(place.read(), (*trees.ARRAYS, float)) for place in moved):
            self._checks.fail(
                "memory",
                f"The normalizer updated {freezing.names_of(moved)} during the evaluation. Make it skip the update "
                "when `self.training` is false.",
            )
