"""Random actions are those of a plain loop that draws them from each episode's seed."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_eval_callback import Actor, EvalError, Evaluator, evaluate
from rl_eval_callback.settings import Settings
from tests.fakes import Echo, TensorCorridor, identity, records, zeros
from tests.rollout.steps import Walk, by_parity, plain_steps, records_of, ways
from tests.rollout.test_video import steps_shown


def rolling_mask(step):
    return np.roll([True, True, False, True, False], step)


def flags(*values):
    return np.array(values, np.int8)


def actions_of(result):
    return torch.cat([each["action"] for each in result.trajectories])


MASKED = partial(Walk, mask=rolling_mask, longer=64)


@pytest.mark.parametrize("way", ways())
def test_the_score_is_the_plain_loops_wherever_it_is_played(way):
    env, settings = ways(MASKED)[way]
    expected = plain_steps(MASKED, by_parity, 7, 0.3, mask_of=lambda mask: mask.astype(np.int8))
    assert records(evaluate(by_parity, env, num_episodes=7, epsilon=0.3, **settings)) == records_of(expected)
    assert records_of(expected) != records_of(plain_steps(MASKED, by_parity, 7))


def test_random_actions_are_as_frequent_as_asked_and_uniform():
    actions = actions_of(evaluate(zeros, partial(Walk, longer=300), epsilon=0.25, trajectories=True))
    assert (actions.bincount() / len(actions)).tolist() == pytest.approx([0.8, 0.05, 0.05, 0.05, 0.05], abs=0.012)


def full(*shape, dtype=torch.int64):
    return lambda observations: torch.ones(len(observations), *shape, dtype=dtype)


BOX = spaces.Box(np.float32([-1, 0]), np.float32([2, 5]))
SPACES = {
    "Box": (BOX, full(2, dtype=torch.float32)),
    "Discrete from 1": (spaces.Discrete(3, start=1), full()),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3]), full(2)),
    "MultiBinary": (spaces.MultiBinary(3), full(3)),
    "Tuple": (spaces.Tuple([spaces.Discrete(3), BOX]), lambda each: (full()(each), torch.ones(len(each), 2))),
    "Dict": (spaces.Dict(a=spaces.Discrete(3), b=BOX), lambda each: {"a": full()(each), "b": torch.ones(len(each), 2)}),
}


@pytest.mark.parametrize("name", SPACES)
def test_every_kind_of_space_is_drawn_from(name):
    space, policy = SPACES[name]
    make = partial(Walk, space)
    assert records(evaluate(policy, make, num_episodes=5, epsilon=0.5)) == records_of(plain_steps(make, policy, 5, 0.5))


@pytest.mark.parametrize(
    ("name", "mask", "in_gymnasium"),
    [
        ("MultiDiscrete", flags(0, 1, 1, 0, 1), (flags(0, 1), flags(1, 0, 1))),
        ("MultiDiscrete", (flags(0, 1), flags(1, 0, 1)), None),
        ("MultiBinary", flags(1, 0, 0, 1, 1, 1), flags(0, 1, 2)),
        ("MultiBinary", flags(0, 1, 2), None),
        ("Tuple", (flags(1, 0, 1), None), None),
        ("Dict", {"a": flags(1, 0, 1), "b": None}, None),
    ],
)
def test_a_mask_may_be_gymnasiums_or_flat(name, mask, in_gymnasium):
    space, policy = SPACES[name]
    make = partial(Walk, space, lambda _: mask)
    expected = plain_steps(make, policy, 5, 0.5, mask_of=lambda _: mask if in_gymnasium is None else in_gymnasium)
    assert records(evaluate(policy, make, num_episodes=5, epsilon=0.5)) == records_of(expected)


class MaskByMethod(Walk):
    def action_masks(self):
        return [False, False, True, False, True]


def mask_in_observation():
    space = spaces.Dict(observation=Walk.observation_space, action_mask=spaces.MultiBinary(5))
    return gym.wrappers.TransformObservation(
        Walk(), lambda each: {"observation": each, "action_mask": flags(0, 0, 1, 0, 1)}, space
    )


@pytest.mark.parametrize(
    ("make", "policy"), [(MaskByMethod, zeros), (mask_in_observation, lambda each: zeros(each["observation"]))]
)
def test_a_mask_may_come_from_a_method_or_with_the_observation(make, policy):
    assert actions_of(evaluate(policy, make, epsilon=1, trajectories=True)).unique().tolist() == [2, 4]


def test_a_task_is_played_alike_beside_one_that_has_a_mask():
    space, policy = SPACES["MultiDiscrete"]
    tasks = {"masked": partial(Walk, space, lambda _: flags(0, 1, 1, 0, 1)), "free": partial(Walk, space)}
    together = evaluate(policy, tasks=tasks, num_episodes=4, epsilon=0.5)
    assert records(together)[4:] == records_of(plain_steps(tasks["free"], policy, 4, 0.5))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_action_replaces_one_step_of_a_chunk(workers):
    def chunks(observations):
        return torch.arange(3).expand(len(observations), 3)

    settings = {"num_episodes": 7, "num_envs": 3, "num_workers": workers, "policy_in_workers": False}
    expected = plain_steps(Walk, lambda each: each[:, 0].long() % 3, 7, 0.4)
    assert records(evaluate(chunks, Walk, n_action_steps=3, epsilon=0.4, **settings)) == records_of(expected)


def test_an_actor_is_told_the_action_that_the_env_took():
    class Repeats(Actor):
        def act(self, step):
            return step.action

    result = evaluate(Repeats(), partial(Walk, longer=20), num_episodes=3, epsilon=0.2, trajectories=True)
    drawn = plain_steps(partial(Walk, longer=20), zeros, 3, 0.2)
    for seed, steps, trajectory in zip(range(10**6, 10**6 + 3), drawn, result.trajectories, strict=True):
        rng, action, expected = np.random.default_rng([seed, 1]), 0, []
        rng.integers(2**31)
        for step in steps:
            expected.append(action := step[1] if rng.random() < 0.2 else action)
        assert trajectory["action"].tolist() == expected
    assert len(actions_of(result).unique()) > 2


@pytest.mark.filterwarnings("ignore:The env may reset")
def test_a_tensor_env_is_given_tensors_and_one_observation_at_a_time_works_too():
    batched = evaluate(zeros, TensorCorridor(4, (9,)), num_episodes=4, epsilon=0.5, trajectories=True)
    make = partial(Walk, spaces.Discrete(2), longer=4)
    alone = evaluate(lambda _: 0, make, num_episodes=4, epsilon=0.5, batched=False, trajectories=True)
    expected = [[step[1] for step in steps[:9]] for steps in plain_steps(make, zeros, 4, 0.5)]
    assert [[each["action"][:9].tolist() for each in result.trajectories] for result in (batched, alone)] == [
        expected
    ] * 2


def test_a_film_shows_the_episode_that_was_scored_and_the_next_evaluation_repeats_it():
    with Evaluator(Walk, num_episodes=4, num_videos=1, epsilon=0.6, trajectories=True) as evaluator:
        result = evaluator.evaluate(zeros)
        assert evaluator.evaluate(zeros).episodes == result.episodes
    ((position, video),) = result.videos.items()
    places = result.trajectories[position]["reward"]
    assert steps_shown(video)[1:] == pytest.approx((2 * places).tolist(), abs=0.7)
    assert result.trajectories[position]["action"].any()


def test_the_envs_own_space_keeps_its_generator():
    env = Walk()
    env.action_space.seed(0)
    before = env.action_space.np_random.bit_generator.state
    evaluate(zeros, env, num_episodes=2, epsilon=1)
    assert env.action_space.np_random.bit_generator.state == before


@pytest.mark.parametrize("value", [1.5, -0.1, "5%", True, float("nan"), [0.1]])
def test_a_value_that_is_no_chance_is_refused(value):
    with pytest.raises(EvalError, match=r"`epsilon` must be a number from 0 to 1, such as 0\.05 for 5%"):
        Evaluator(Walk, epsilon=value)


@pytest.mark.parametrize("value", [0.25, "0.25", " 25e-2 ", np.float32(0.25), torch.tensor(0.25)])
def test_a_chance_is_read_as_people_type_it(value):
    assert Settings.parse({"epsilon": value}).epsilon == 0.25


def test_an_unbounded_box_is_refused_with_a_wrapper_that_works():
    with pytest.raises(EvalError, match="is unbounded") as refusal:
        evaluate(identity, Echo, epsilon=0.1)
    wrapper = str(refusal.value).split("`")[3]
    returns = evaluate(
        identity, lambda: eval(wrapper, {"gymnasium": gym, "env": Echo(5.0)}), epsilon=1, clip_actions=False
    ).returns
    assert -1 < returns.min() < -0.5 < 0.5 < returns.max() < 1


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(EvalError, match=r"action mask in episode 0 .* does not fit Discrete\(5\)"):
        evaluate(zeros, partial(Walk, mask=lambda _: flags(1, 0)), epsilon=1)
