"""The actor that the loop plays. It tries the policy out on the first observations, and then plays that plan."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import Checks, EvalError, Finding, StartOver, quote
from rl_eval_callback.policies import memory
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.memory_names import MemoryName, probe_memory_names
from rl_eval_callback.policies.trying import Evidence, Lessons, Stage, try_out
from rl_eval_callback.policies.windows import Act, Chunks, History
from rl_eval_callback.rollout.checkpoint_sample import Sample, Sampler
from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.rollout.late_memory import LateMemory
from rl_eval_callback.rollout.policy_checks import PolicyChecks
from rl_eval_callback.rollout.sampling import may_part_rows, served, with_episode_noise, without_other_draws
from rl_eval_callback.rollout.speed import Measurements, QuickestCall
from rl_eval_callback.rollout.speed.shortcuts import with_shortcuts
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.global_draws import GlobalDraws
from rl_eval_callback.support.trees import Tree


@dataclass
class Experience:
    """What playing has shown of the policy, kept from one evaluation to the next."""

    lessons: Lessons = field(default_factory=Lessons)
    one_at_a_time: bool = False
    """Whether the policy has a memory and takes one observation, so that episodes must be played one by one."""
    has_stray_draws: bool = False
    """Whether a generator has moved although each episode had its own noise. Each call is then watched."""
    measurements: Measurements = field(default_factory=Measurements)


class Judges(NamedTuple):
    """The checks of the policy, and where they report to."""

    policy_checks: PolicyChecks
    checks: Checks
    task: Task
    """The task of the evaluation env."""


class PlannedActor:
    """The actor of one try at an evaluation. Its private copy lasts until the stack closes."""

    def __init__(
        self,
        agent: Agent,
        stage: Stage,
        envs: EnvBatch,
        judges: Judges,
        experience: Experience,
        isolation: Isolation,
        job: Job,
        stack: ExitStack,
    ) -> None:
        self._job = job
        self._noise = job.noise if may_part_rows(envs) and not job.only_checks else None
        """What is expected of a sampling policy; None if nothing depends on that."""
        self._draws: GlobalDraws | None = None
        self._agent, self._stage, self._envs, self._judges = agent, stage, envs, judges
        self._experience, self._isolation, self._stack = experience, isolation, stack
        self._evidence: Evidence | None = None
        stack.callback(vars(self).clear)  # Its parts refer to each other, and would keep the copy alive.
        self._calls = 0
        self.in_rounds = False
        """Whether a row that has finished must wait for the others, since the policy has a memory."""
        self.rows_at_once = 1 if experience.one_at_a_time else envs.rows
        self.steps_between_calls = stage.reader.n_action_steps or 1

    @property
    def is_stateless(self) -> bool:
        """Whether a row's action is known to depend on that row's input alone."""
        if self._evidence is None:
            return False
        checks = self._judges.checks
        shares_noise = self._plan.draws and not self._has_episode_noise
        return not self._has_state() and not shares_noise and checks.wants("row_mixing") and checks.wants("memory")

    @property
    def plays_episodes_apart(self) -> bool:
        """Whether it was seen that no episode depends on which others are played beside it, or waits for them."""
        return self.is_stateless and self._envs.replayable and self._draws is not None and not self._draws.were_made

    @property
    def acts_alike_in_any_row(self) -> bool:
        """Whether it was seen that an episode's row changes no bit of its actions. Once true, it stays so."""
        return self._call.ignores_the_row

    @property
    def _has_episode_noise(self) -> bool:
        return self._plan.noise is not None and self._noise is not None

    def acting(self) -> Act:
        """Make the function that one loop calls at each step."""
        act: Act = self._act
        reader = self._stage.reader
        act = Chunks(act, reader.n_action_steps) if reader.n_action_steps else act
        return History(act, reader.n_obs_steps) if reader.n_obs_steps else act

    def begin_round(self, step: Step, seed: int) -> None:
        if self._evidence is None:
            with kept_generators():
                self._prepare(step)
        copy = self._plan.copy
        copy.journal.rewind([place for place in copy.journal.written if place not in copy.logs])
        copy.seed(seed)
        try:
            self._plan.reset()
        except Exception as error:
            raise EvalError(f"The policy's `reset` raised {quote(error)}") from error
        copy.journal.note_new_writes()

    def pause(self) -> None:
        """Call it before envs are reset, and after a round's last step."""
        if self._draws is None:
            return
        self._draws.pause()
        if self._draws.were_made and self._has_episode_noise and not self._experience.has_stray_draws:
            self._experience.has_stray_draws = True
            raise StartOver("Either the policy or the env draws from a global generator.")

    def finish(self, later: Sequence[Tree]) -> None:
        """After the scored episodes, hand the user's logs back, and check for what only `later` observations show."""
        self._late_memory.finish()
        self._plan.copy.hand_over_logs()
        if self._judges.checks.wants("row_mixing") and not self.in_rounds:
            is_suspect = self._evidence is None or self._evidence.apart is None
            self._report(self._judges.policy_checks.of_later_observations(self._plain_trials, later, is_suspect))

    def after_on_step(self) -> None:
        """Check that `on_step` has not changed the user's policy in a way that matters. Our copy did not follow."""
        assert self._evidence is not None
        if self._judges.checks.wants("memory"):
            with ExitStack() as stack:
                afterwards = self._try_out(stack)
                self._judges.checks.report(self._judges.policy_checks.of_on_step(self._evidence, afterwards))

    def probe_memory_names(self) -> frozenset[MemoryName]:
        """Name the policy's memory, by trial calls. Call it after `finish`."""
        assert self._evidence is not None
        return probe_memory_names(
            self._plain_trials, self._evidence.memory is not None or not self._judges.checks.wants("memory")
        )

    def take_sample(self, sampler: Sampler) -> Sample | None:
        questions = sampler.questions(with_info=isinstance(self._plan.convention, ExplicitActor))
        answers = self._judges.policy_checks.ask(self._plain_trials, questions)
        return answers and Sample(self._stage._replace(env=None), questions, answers)

    def describe_policy(self) -> str:
        plan = self._plan
        group = f" on the {name!r} group" if (name := plan.convention.inputs.group) else ""
        resets = ", with `reset()` before each round" if plan.resets else ""
        return f"{plan.convention.description}{group}, taking {plan.reading.description}{resets}"

    def describe_normalizer(self) -> str:
        normalizer = self._agent.normalizer
        if normalizer is None:
            return "none"
        if normalizer.live is not None and self._plan.convention.inputs.normalizer is None:
            return f"{normalizer.description}, frozen, which the policy applies itself"
        return f"{normalizer.description}, frozen"

    def _act(self, step: Step) -> Actions:
        self._calls += 1
        if self._draws is not None:
            self._draws.resume()
        if self._plan.convention.takes_mask:
            step.mask = self._envs.masks(step)
        try:
            actions = self._served_act(step)
        except (EvalError, StartOver):
            raise
        except Exception as error:
            self._plan.copy.take_the_blame(error)
            raise EvalError(
                f"The policy, on the batch that holds {self._locate(step)}, raised {quote(error)}"
            ) from error
        if new := self._journal.note_new_writes():
            if not self.in_rounds:
                self._call.give_up()
            self._late_memory.on_new_state(new, self._calls)
        return actions

    def _look_and_act(self, step: Step) -> Actions:
        if self._calls == self._late_memory.next_look:
            return self._late_memory.look(self._checked_act, step)
        return self._checked_act(step)

    def _prepare(self, step: Step) -> None:
        policy_checks, checks, _ = self._judges
        step.mask = self._envs.masks(step) if self._agent.may_take_mask else None
        # A copy, since the loop and the envs write over the step.
        self._first_step = replace(step, observation=trees.owned(step.observation), playing=dict(step.playing))
        self._first_step.time, self._first_step.reward = step.time.copy(), step.reward.copy()
        evidence = self._evidence = self._try_out(self._stack)
        self._trials, self._plan, self._journal = evidence.trials, evidence.trials.plan, evidence.trials.journal
        self._judge(evidence)
        self.in_rounds = self._plan.remembers or evidence.memory is not None
        if self.in_rounds and self._plan.reader.unbatched and self.rows_at_once > 1:
            self._experience.one_at_a_time = True
            raise StartOver("The policy has a memory for one observation only.")
        logs = memory.probe_logs(self._trials) if evidence.memory is None else []
        self._plain_trials = self._trials
        if not self._plan.reader.deterministic:
            self._trials = with_episode_noise(evidence, self._noise, self._stack)
        if evidence.apart is not None and self._envs.can_build:  # A read makes us start over.
            self._trials = self._trials.revised(self._trials.first, scratch=evidence.apart.scratch)
        evidence = self._evidence = replace(evidence, trials=with_shortcuts(self._trials))
        self._trials, self._plan = evidence.trials, evidence.trials.plan
        call = self._call = self._make_quickest_call()
        self._stack.callback(vars(call).clear)
        self._checked_act = policy_checks.during_play(lambda step: call.act(step), evidence, checks, self._locate)
        self._late_memory = LateMemory(
            evidence, lambda seen: checks.report(policy_checks.of_memory(seen)), self.in_rounds, checks.wants("memory")
        )
        self._served_act = served(self._look_and_act, self._plan)
        if self._has_episode_noise and self._experience.has_stray_draws:
            self._served_act = without_other_draws(self._served_act, self._plan)
        if self._has_episode_noise or self._job.may_move:
            self._draws = GlobalDraws(self._plan.copy.generators)
        self._journal.rewind()
        self._plan.copy.logs.update(logs)
        self._journal.start_watching()

    def _try_out(self, stack: ExitStack) -> Evidence:
        return try_out(self._agent, self._stage, self._first_step, self._isolation, self._experience.lessons, stack)

    def _judge(self, evidence: Evidence) -> None:
        policy_checks, checks, task = self._judges
        # An `Actor` is told each row's task and info, and may take the first row's for all at any later step.
        if not checks.wants("row_mixing") or evidence.memory == "" or isinstance(self._plan.convention, ExplicitActor):
            self._envs.require_one_task()
        for finding in policy_checks.before_play(evidence, task, checks):
            self._report(finding)

    def _report(self, finding: Finding | None) -> None:
        if finding is not None and finding.check == "row_mixing":  # It may only be taking one row's task for all.
            self._envs.require_one_task()
        self._judges.checks.report(finding)

    def _has_state(self) -> bool:
        return self.in_rounds or bool(self._trials.state()) or self._plan.may_sample

    def _make_quickest_call(self) -> QuickestCall:
        plan, has_state, is_stateless = self._plan, self._has_state(), self.is_stateless
        call = QuickestCall(self._trials, self._experience.measurements, self._isolation.threads)
        is_on_cpu = all(getattr(each, "is_cpu", True) for each in plan.copy.structure.arrays())
        if plan.reader.unbatched or not is_on_cpu:
            return call
        if not has_state:
            # An idle row of a batched env is stepped on, and its actions may move the others' generator.
            call.try_batching(drops_rows=is_stateless and self._envs.independent)
        elif plan.remembers and self._envs.can_build:
            call.try_threads()
        return call

    def _locate(self, step: Step) -> str:
        return self._envs.locate(step, next(iter(step.playing)))
