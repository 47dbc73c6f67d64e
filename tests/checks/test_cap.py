"""Our default cap never ends an episode in silence."""

from functools import partial

import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Corridor, Echo, TensorCorridor, zeros
from tests.training import Climber, callback, fit

QUARTER_HOURS = 35_040


@pytest.fixture
def short_default(monkeypatch):
    monkeypatch.setattr("rl_eval_callback.settings.FALLBACK_STEP_CAP", 20)


def test_a_year_of_quarter_hours_is_refused_and_the_advice_scores_it_whole():
    play = partial(evaluate, zeros, partial(Corridor, (QUARTER_HOURS,)), num_episodes=1)
    with pytest.raises(EvalError, match=r'after 30,000 steps.*`max_episode_steps`.*skip_checks=\["cap"\]'):
        play()
    assert play(max_episode_steps=QUARTER_HOURS).returns.tolist() == [QUARTER_HOURS]


@pytest.mark.usefixtures("short_default")
@pytest.mark.parametrize("env", [partial(Corridor, (3, 21)), partial(TensorCorridor, 2, (3, 21))])
def test_one_long_episode_is_enough_and_a_cap_of_the_users_is_silent(env, recwarn):
    with pytest.raises(EvalError, match="Episode 1 was still running after 20 steps"):
        evaluate(zeros, env, num_episodes=2)
    for settings in ({"max_episode_steps": 20}, {"skip_checks": ["cap"]}):
        assert evaluate(zeros, env, num_episodes=2, **settings).metrics["capped_rate"] == 0.5
    assert not recwarn


@pytest.mark.usefixtures("short_default")
def test_an_episode_that_ends_by_itself_at_the_cap_is_whole():
    assert evaluate(zeros, partial(Corridor, (20,)), num_episodes=1).returns.tolist() == [20]


@pytest.mark.usefixtures("short_default")
def test_each_task_has_its_own_cap():
    tasks = {"cut": {"max_episode_steps": 5}, "forgotten": {}}
    with pytest.raises(EvalError, match="Episode 0 of the task 'forgotten'"):
        evaluate(zeros, partial(Corridor, (99,)), tasks=tasks, num_episodes=1)


class Balances(Echo):
    """A good enough action keeps it going for ever."""

    def step(self, action):
        observation, reward, _, *rest = super().step(action)
        return observation, reward, reward < 30, *rest


@pytest.mark.usefixtures("short_default")
def test_late_in_a_fit_it_warns_once_and_training_goes_on():
    with pytest.warns(UserWarning, match="our default cap") as told:
        trainer = fit(Climber(), callback(Balances, every_n_steps=20), max_steps=60)
    assert (trainer.global_step, sum("default cap" in str(each.message) for each in told)) == (60, 1)
