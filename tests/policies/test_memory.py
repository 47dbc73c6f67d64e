"""Policies that remember: blank at each episode's start, or refused."""

from collections import defaultdict, deque
from enum import Enum
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from rl_eval_callback import EvalError, Evaluator
from tests.fakes import plain_loop, records, sync
from tests.memory_policies import (
    KINDS,
    ROBOTS,
    Chunks,
    Clock,
    Delayed,
    History,
    MustBeReset,
    Queues,
    Recurrent,
    Remembers,
    Scripted,
    Smoothing,
)
from tests.remembering import EPISODES, ROWS, Digits, alone, alone_on_a_copy, close_to, played
from tests.training import Climber, callback, fit


def keyed():
    space = spaces.Dict({"observation.state": Digits.observation_space})
    return wrappers.TransformObservation(Digits(), lambda obs: {"observation.state": obs}, space)


def through_keys(robot):
    return lambda obs: robot.select_action({"observation.state": obs})


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("kind", [*KINDS, Scripted])
def test_a_policy_with_reset_scores_as_in_the_plain_loop_every_time(kind, rows):
    policy = kind()
    expected = alone_on_a_copy(policy)
    with Evaluator(Digits, num_episodes=EPISODES, num_envs=rows) as evaluator:
        assert [records(evaluator.evaluate(policy)) for _ in range(3)] == [close_to(expected)] * 3


@pytest.mark.parametrize("training_rows", [1, ROWS, 7])
@pytest.mark.parametrize("kind", [*KINDS, Scripted])
def test_training_goes_on_from_its_own_memory(kind, training_rows):
    def training(evaluates):
        torch.manual_seed(0)
        policy = kind()
        expected = alone_on_a_copy(policy)
        policy.reset()
        before = [policy(torch.full((training_rows, 2), float(t))) for t in range(3)]
        assert not evaluates or played(policy) == close_to(expected)
        return torch.cat([*before, *(policy(torch.full((training_rows, 2), float(t))) for t in range(4))])

    assert torch.equal(training(evaluates=True), training(evaluates=False))


@pytest.mark.parametrize("kind", ROBOTS)
@pytest.mark.parametrize("steps_into_a_chunk", [0, 1])
def test_a_lerobot_policy_needs_only_its_keys_mapped(kind, steps_into_a_chunk):
    robot = kind()
    expected = close_to(alone(through_keys(robot), robot.reset))
    robot.reset()
    for _ in range(steps_into_a_chunk):
        through_keys(robot)(torch.ones(ROWS, 2))
    robot.train()
    assert played(through_keys(robot)) == expected
    assert played(robot, keyed) == expected
    assert played(robot.select_action, keyed) == expected
    assert robot.training


@pytest.mark.parametrize("kind", [History, Delayed, Recurrent])
def test_memory_is_blanked_on_a_vector_env_and_inside_a_plain_sequential(kind):
    policy = kind()
    expected = close_to(alone_on_a_copy(policy))
    assert played(policy, partial(sync, Digits, ROWS)) == expected
    assert played(nn.Sequential(nn.Identity(), policy)) == expected


def test_policies_with_memory_score_the_same_in_workers():
    history, robot = History(), Queues()
    with Evaluator(Digits, num_episodes=EPISODES, num_envs=ROWS, num_workers=1) as evaluator:
        assert records(evaluator.evaluate(history)) == close_to(alone_on_a_copy(history))
        assert records(evaluator.evaluate(through_keys(robot))) == close_to(alone(through_keys(robot), robot.reset))


def test_memory_that_training_has_driven_past_all_that_we_observe_is_blanked():
    class Record(Remembers):
        def reset(self):
            self.best = torch.zeros(1, 1)

        def forward(self, obs):
            self.best = self.best.maximum(obs[:, :1])
            return self.best

    policy = Record()
    expected = alone_on_a_copy(policy)
    policy(torch.full((ROWS, 2), 10.0))
    assert played(lambda obs: policy(obs)) == expected


def test_two_parts_that_remember_are_both_reset():
    first, second = History(), Clock()

    def policy(obs):
        return first(obs) + second(obs)

    assert played(policy) == close_to(alone(policy, lambda: (first.reset(), second.reset())))


def test_a_function_that_takes_a_state_may_call_reset_itself():
    robot = Chunks()

    def policy(obs, state):
        if state is None:
            robot.reset()
        return through_keys(robot)(obs), 0

    assert played(policy) == close_to(alone(through_keys(robot), robot.reset))


def test_a_state_that_is_changed_in_place_is_not_taken_for_sampling():
    def policy(obs, state):
        past = state or []
        past.append(obs[:, :1])
        return sum(past) + 0 * torch.randn(len(obs), 1), past

    past = []
    assert played(policy) == alone(lambda obs: past.append(obs[:, :1]) or sum(past), past.clear)


class Agent:
    """NumPy, one observation at a time."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.integral, self.notes = np.zeros(2), defaultdict(list)

    def act(self, obs):
        self.integral += obs
        self.notes["seen"].append(obs)
        return np.array([self.integral[0] - self.notes["seen"][0][1]])


def test_an_unbatched_agent_with_memory_plays_one_episode_at_a_time():
    agent = Agent()
    ours = played(agent, batched=False)
    assert agent.integral.tolist() == [0, 0]
    assert not agent.notes
    assert ours == plain_loop(lambda: agent.reset() or Digits(), agent.act, EPISODES)


def without_reset(kind):
    policy = kind()
    policy.reset = None
    return policy


@pytest.mark.parametrize("kind", [kind for kind in [*KINDS, Scripted] if kind is not MustBeReset])
def test_memory_that_cannot_be_blanked_is_refused(kind):
    with pytest.raises(EvalError, match=r"keeps state between calls in `policy\.\w+`.*Give it a `reset\(\)`"):
        played(without_reset(kind))


@pytest.mark.parametrize("kind", [History, Clock, Delayed])
def test_a_reset_that_blanks_only_a_part_is_refused(kind):
    class Forgetful(Smoothing):
        def __init__(self):
            super().__init__()
            self.inner = without_reset(kind)

        def forward(self, obs):
            return super().forward(obs) + self.inner(obs)

    with pytest.raises(EvalError, match="does not blank all of it"):
        played(Forgetful())


def test_memory_that_shows_only_late_in_a_long_episode_is_blanked_or_refused():
    class Late(Clock):
        def forward(self, obs):
            self.t += 1
            return self.net(obs) * (2 if self.t > 60 else 1)

    policy, env = Late(), partial(Digits, 80)
    assert played(policy, env) == close_to(alone_on_a_copy(policy, env=env))
    with pytest.raises(EvalError, match=r"`policy\.t`"):
        played(without_reset(Late), env)


def test_memory_that_starts_only_at_an_event_is_blanked_or_refused():
    class Latch(Remembers):
        def reset(self):
            self.opened = None

        def forward(self, obs):
            event = obs[:, :1] == 9
            if event.any():
                self.opened = event if self.opened is None else self.opened | event
            return self.net(obs) + (0 if self.opened is None else self.opened)

    policy = Latch()
    assert played(policy) == close_to(alone_on_a_copy(policy))
    with pytest.raises(EvalError, match=r"`policy\.opened`"):
        played(without_reset(Latch))


def test_skipping_the_memory_check_plays_each_round_from_trainings_state():
    policy = History()
    expected = alone_on_a_copy(policy)
    policy.reset = None
    assert played(policy, skip_checks=["memory"]) == close_to(expected)
    assert policy.past == []


def test_the_reset_of_a_policy_that_does_not_remember_changes_neither_its_score_nor_the_policy():
    class Stateless(nn.Linear):
        gain = 1

        def reset(self):
            self.gain = 5

        def forward(self, obs):
            return super().forward(obs) * self.gain

    policy = Stateless(2, 1)
    assert played(policy) == close_to(alone(policy))
    assert policy.gain == 1


class Collector(History):
    """As many agents do, it owns training's env and resets that too."""

    def __init__(self, env):
        self.env = env
        super().__init__()

    def reset(self):
        self.past = []
        try:
            self.state, _ = self.env.reset()
        except Exception:
            self.state = None


def test_a_reset_that_reaches_trainings_env_is_blocked_and_refused():
    policy = Collector(Digits())
    with pytest.raises(EvalError, match=r"Collector.reset\(\) resets or steps the env in `policy.env`"):
        played(policy)
    assert policy.env.resets == 1
    policy.reset()
    assert policy.env.resets == 2


def test_a_reset_that_reaches_the_env_through_a_data_loader_is_blocked():
    class Experience(IterableDataset):
        env = Digits()

        def __iter__(self):
            yield self.env.reset()

    class Loads(History):
        def reset(self):
            self.past = []
            self.loader = getattr(self, "loader", None) or [DataLoader(Experience())]
            self.loader[0].dataset.env.reset()

    with pytest.raises(EvalError, match="which is training's"):
        played(Loads())
    assert Experience.env.resets == 1


def test_an_agent_whose_reset_only_serves_training_is_scored():
    class Logs(Collector):
        def forward(self, obs):
            self.past.append(obs)
            return self.net(obs)

    policy = Logs(Digits())
    assert played(policy) == close_to(alone(policy.net))
    assert (policy.env.resets, policy.past) == (1, [])


def test_a_parts_reset_is_used_where_the_modules_own_serves_training():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.env = Recurrent(), Digits()

        def reset(self):
            self.env.reset()

        def forward(self, obs):
            return self.actor(obs)

    module = Whole()
    assert played(module) == close_to(alone_on_a_copy(module.actor))
    assert module.env.resets == 0


def test_statistics_beside_memory_are_held_still_and_not_reset():
    class Centres(nn.Module):
        def reset(self):
            self.mean, self.count = torch.zeros(2), 0

        def forward(self, obs):
            centred = obs - self.mean
            self.count += len(obs)
            self.mean += centred.sum(0) / self.count
            return centred

    centres, history = Centres(), History()
    centres.mean, centres.count = torch.full((2,), 3.0), 10
    assert played(nn.Sequential(centres, history)) == close_to(alone(lambda obs: history(obs - 3), history.reset))


def test_memory_that_mixes_the_rows_is_refused_and_scored_unbatched():
    class Baseline(History):
        def forward(self, obs):
            actions = self.net(obs - sum(self.past))
            self.past.append(obs.mean())
            return actions

    policy = Baseline()
    with pytest.raises(EvalError, match="`batched=False`"):
        played(policy)
    assert played(policy, batched=False) == close_to(alone_on_a_copy(policy))


def test_a_reset_that_draws_new_weights_is_refused_and_undone():
    class Reinitializes(History):
        def reset(self):
            self.past = []
            self.net.reset_parameters()

    policy = Reinitializes()
    weights = policy.net.weight.clone()
    with pytest.raises(EvalError, match="changes the weights"):
        played(policy)
    assert torch.equal(policy.net.weight, weights)


def test_a_training_run_keeps_its_memory_across_evaluations():
    class Trains(Climber):
        def __init__(self):
            super().__init__()
            self.history = History()

        def training_step(self, batch, batch_idx):
            self.history(torch.full((1, 2), float(batch_idx)))
            return super().training_step(batch, batch_idx)

    module = Trains()
    expected = np.mean([reward for reward, _ in alone_on_a_copy(module.history)])
    trainer = fit(module, callback(Digits, policy="history", num_episodes=EPISODES, every_n_steps=2), max_steps=4)
    assert trainer.logger.column("eval/avg_reward") == pytest.approx([expected] * 3, rel=1e-5)
    assert [obs.tolist() for obs in module.history.past] == [[[t, t]] for t in range(4)]


ACTION = "action"


class Feature(Enum):
    ACTION = 1


class QueuesByKey(Remembers):
    """As in LeRobot, a name in `reset` is also that of an enum's member."""

    def reset(self):
        self.queues = {ACTION: deque([0.0], maxlen=2)}

    def forward(self, obs):
        self.queues[ACTION].append(self.net(obs) * Feature.ACTION.value)
        return sum(self.queues[ACTION])


def test_an_enum_that_the_policy_names_is_not_taken_for_its_memory():
    policy = QueuesByKey()
    assert played(lambda obs: policy(obs)) == close_to(alone_on_a_copy(policy))
