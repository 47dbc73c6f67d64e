"""Compare the tasks of the envs that training steps with the evaluation env's."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
from torch import nn

from rl_eval_callback.checks import same_env, same_task
from rl_eval_callback.checks.acts_as_training import expected_of, tried_on
from rl_eval_callback.checks.unused_normalizer import unused_normalizer
from rl_eval_callback.checks.wrappers import WrapperListener
from rl_eval_callback.envs.layers import (
    batch_size,
    core_of,
    declared_limit,
    is_single_use,
    remote_envs,
    spec_of,
    sub_envs,
)
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.task import HeldMean, Task
from rl_eval_callback.envs.wrappers import InputWrapper
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.lightning import survey
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.policies.trying import Lessons
from rl_eval_callback.rollout.suite import Suite
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Array, Tree


class TrainingTasks:
    def __init__(self, view: ModuleView) -> None:
        self._view, self._settings = view, view.config.settings
        self._stepped: dict[int, Task] = {}
        self._wrappers: list[WrapperListener] = []
        self._compared: tuple[Task, ...] = ()
        self._extras: list[InputWrapper] | None = None
        self.why_not_compared: str | None = None
        self.meant: list[str] = []
        """Each difference between training's env and ours that is taken to be on purpose."""

    def add(self, env: Env, patches: ExitStack) -> None:
        """Take in an env that training has stepped."""
        if id(env) not in self._stepped:
            wrappers = self._wrappers_of(env)
            if wrappers.task not in self._stepped.values():
                self._wrappers = [*self._wrappers, wrappers] if self._stepped else [wrappers]
                wrappers.listen(patches)
            self._stepped[id(env)] = wrappers.task

    def listen(self, patches: ExitStack) -> None:
        self._wrappers[0].listen(patches)

    def judge(self, ours: Task, checks: Checks, is_early: bool) -> None:
        first = self._wrappers[0]
        if not self._compared and remote_envs(first.env) and same_task.lacking(ours, first.task):
            first.play_a_copy()
        is_first = not self._compared
        self._compare_tasks(ours, Checks(checks.skipped, is_early or is_first, checks.notes))
        if is_first and checks.wants("training_task"):
            self._compare_attributes(first, ours, Checks(checks.skipped, True, checks.notes))

    def _compare_attributes(self, training: WrapperListener, ours: Task, checks: Checks) -> None:
        source, theirs, settings = self._source(), _single(training.env), self._settings
        if ours.name != training.task.name:
            self.meant.append(f"training's env is {training.task.name} and ours {ours.name}")
            return
        # A second copy here may harm a simulator that was put into workers so as to be alone in its process.
        may_build = source.owned and not (settings.num_workers and settings.num_envs == 1)
        self.why_not_compared = "we cannot try its attributes on a new single env"
        if theirs is None or not may_build or any(map(is_single_use, (theirs, training.env))):
            return
        found, built = [], []
        with suppress(Exception), ExitStack() as stack:

            def new_env() -> Env:
                env = _built(source, stack)
                if source.is_trainings(env) or (single := _single(env)) is None:
                    raise LookupError
                built.append(env)
                return single

            found = same_env.differences(theirs, new_env, source)
            self.why_not_compared = None
            if (trainings := declared_limit(theirs)) != (own := declared_limit(built[0])):
                self.meant.append(f"the time limit is {trainings} in training and {own} here")
        # An argument of the constructor has been judged already, and may be a seed.
        spec = spec_of(core_of(theirs))
        is_bare_id = source.spec is not None and not settings.env_kwargs and spec is not None
        if found and is_bare_id and _arguments(spec) == _arguments(source.spec):
            checks.fail(
                "training_task",
                f"Training's env has been changed since it was made: {'; '.join(map(str, found[:3]))}. Write a "
                "function that makes the env and sets the values to score with, and pass it as `env`.",
            )
        self.meant += map(str, found)

    def _wrappers_of(self, env: Env) -> WrapperListener:
        normalizer = None
        with suppress(EvalError):  # The evaluation reports it.
            normalizer = self._view.agent().normalizer
        return WrapperListener(env, Task.of(env, normalizer and normalizer.live))

    def find_extra_wrappers(self, ours: Task) -> list[InputWrapper]:
        """The wrappers that only our env has and that may change something.

        If their classes do not tell, an evaluation env is built and played, once.
        """
        names = same_task.lacking(self._wrappers[0].task, ours)
        if self._extras is None:
            self._extras = [each for each in ours.wrappers if each.name in names and not each.normalizes]
            if not all(each.certain for each in self._extras) and (source := self._source()).owned:
                with suppress(Exception), ExitStack() as stack:
                    heard = WrapperListener(env := _built(source, stack), ours)
                    heard.play(env, **source.reset_arguments(source.settings.seed))
                    self._extras = [each for each in heard.task.wrappers if each.certain and each.name in names]
        return self._extras

    def _source(self) -> EnvSource:
        """The evaluation env's source. In a suite it is the first task's, which is the one that is compared."""
        return next(iter(Suite.of(self._view.config.env, self._settings).sources.values()))

    def _compare_tasks(self, ours: Task, checks: Checks) -> None:
        tasks, view = tuple(each.task for each in self._wrappers), self._view
        if tasks != self._compared:
            self._compared, view.training = tasks, replace(view.training, tasks=tasks)
            ours = same_task.with_chosen_arguments(ours, self._source(), self._wrappers[0].env)
            checks.report(same_task.other_task(ours, tasks, view.config.normalizer is not None, self._settings))

    def judge_unheard(self, ours: Task, checks: Checks) -> None:
        """Compare with the envs that the module holds, where training steps none, as when it learns offline."""
        view = self._view
        envs = [env for _, env in view.held_envs() if env is not view.config.env]
        self._wrappers = list(map(self._wrappers_of, envs))
        for wrappers in self._wrappers:
            if same_task.lacking(ours, wrappers.task):
                wrappers.play_a_copy()
        if envs:
            self._compare_tasks(ours, checks)
        if envs and (means := survey.unnamed_means(view.config, view.module, *view.data())):
            agent, finding = view.agent(), None
            with (
                suppress(Exception),
                tried_on(agent, self._settings, envs[0], [_made_up_observation(envs[0])], Lessons()) as trials,
            ):
                finding = unused_normalizer(trials, ours, means)
            checks.report(finding)

    def judge_batch(self, before: Mapping[nn.Module, list[Array]], ours: Task, checks: Checks) -> None:
        """Report statistics that training applies to a batch and we do not.

        `before` has those of each layer's input.
        """
        agent, finding, source = self._view.agent(), None, self._source()
        reach = agent.reach()
        if not any(statistics and layer in reach for layer, statistics in before.items()):
            return
        with suppress(Exception), ExitStack() as stack:
            env = _built(source, stack)
            history = [_made_up_observation(env)] * (self._settings.n_obs_steps or 1)
            trials = stack.enter_context(tried_on(agent, self._settings, env, history, Lessons()))
            first_layer = list(expected_of(trials, self._settings).inputs)[-1]
            applied = "An array that training applies to each batch before the policy's first layer"
            advice = "Do to the observations what training does in a method of the module, and name it in `normalizer`"
            means = [HeldMean(applied, "", each, advice, is_loose=True) for each in before.get(first_layer, ())]
            finding = unused_normalizer(trials, ours, means)
        checks.report(finding)


def _built(source: EnvSource, stack: ExitStack) -> Env:
    """A new evaluation env, which is closed with the stack."""
    stack.callback(source.close, env := source.build(source.settings.seed))
    return env


def _made_up_observation(env: Env) -> Tree:
    space = copy.deepcopy(env.observation_space)
    space.seed(0)
    return space.sample()


def _single(env: Env) -> Env:
    """The env or its first sub-env; None if neither is a single Gymnasium env in this process."""
    first = next(iter(sub_envs(env)), env)
    return first if isinstance(first, gym.Env) and batch_size(first) is None else None


def _arguments(spec: Any) -> str:
    return repr({name: value for name, value in spec.kwargs.items() if name != "render_mode"})
