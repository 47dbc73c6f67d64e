"""What is particular to Isaac Lab, mjlab and older rsl_rl, against stand-ins. `tests/mjlab` has the real mjlab."""

import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.ecosystem.stand_ins import (
    ActorCritic3,
    DirectTask,
    IsaacLike,
    MjlabLike,
    RslRlWrapper,
    approach,
    point_loop,
)
from tests.fakes import SEED, records

WRAPPERS = {"raw": lambda env: env, "gymnasium": gym.wrappers.OrderEnforcing, "rsl_rl": RslRlWrapper}


def stand_still(position):
    return 0 * position


def approach_loop(episodes):
    return point_loop(lambda: lambda observations: approach(observations["policy"]), episodes, 3, SEED)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_task_that_randomises_its_clocks_plays_whole_episodes(wrap):
    env = DirectTask(3)
    assert evaluate(stand_still, wrap(env), num_episodes=6).lengths.tolist() == [12] * 6
    env.reset(seed=0)
    assert env.episode_length_buf.any()


@pytest.mark.parametrize("cls", [IsaacLike, MjlabLike])
@pytest.mark.parametrize("wrap", [WRAPPERS["raw"], RslRlWrapper], ids=["raw", "rsl_rl"])
def test_a_curriculum_is_held_at_its_first_stage(cls, wrap):
    with Evaluator(lambda: wrap(cls(3, curriculum=True)), num_episodes=6) as evaluator:
        with pytest.warns(UserWarning, match=r"curriculum \(distance\) is held where it starts"):
            first = evaluator.evaluate(approach)
        assert records(first) == records(evaluator.evaluate(approach)) == approach_loop(6)


def test_an_endless_config_needs_a_cap():
    endless = partial(MjlabLike, 3, steps=2 * 10**11)
    with pytest.raises(EvalError, match=r"200,000,000,000 steps.*`max_episode_steps`"):
        evaluate(stand_still, endless, num_episodes=3)
    assert evaluate(stand_still, endless, num_episodes=3, max_episode_steps=20).lengths.tolist() == [20] * 3


@pytest.mark.filterwarnings("ignore:The env renders only")
@pytest.mark.parametrize("num_videos", [1, 3])
@pytest.mark.parametrize(
    ("make", "filmed"),
    [
        (lambda: IsaacLike(3), 0),
        (lambda: IsaacLike(3, viewer=SimpleNamespace(env_index=1)), 1),
        (lambda: RslRlWrapper(MjlabLike(3, viewer=SimpleNamespace(env_idx=2))), 2),
    ],
)
def test_only_the_row_in_view_is_filmed(make, filmed, num_videos):
    assert list(evaluate(approach, make, num_episodes=3, num_videos=num_videos).videos) == [filmed]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_rsl_rl_3s_actor_critic_acts_through_its_normalizer(num_workers):
    model = ActorCritic3()
    expected = point_loop(lambda: model.act_inference, 5, 3, SEED)
    assert expected != point_loop(lambda: lambda observations: model.actor(observations["policy"]), 5, 3, SEED)
    with Evaluator(lambda: RslRlWrapper(IsaacLike(3)), num_episodes=5, num_workers=num_workers) as evaluator:
        assert records(evaluator.evaluate(model)) == records(evaluator.evaluate(model.act_inference)) == expected


def test_rsl_rl_3s_actor_critic_samples_when_asked():
    play = partial(evaluate, ActorCritic3(), lambda: IsaacLike(3), num_episodes=3)
    assert records(play(deterministic=False)) == records(play(deterministic=False)) != records(play())


def test_a_worker_starts_the_app_once_and_keeps_its_one_env(monkeypatch):
    recipe = """
        def make_env(num_envs):
            with open("launches", "a") as launches:
                launches.write("x")
            from tests.ecosystem.stand_ins import IsaacLike

            return IsaacLike(num_envs)
    """
    Path("isaac_recipe.py").write_text(textwrap.dedent(recipe))
    monkeypatch.syspath_prepend(Path.cwd())
    policy = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(policy.weight, -0.2)
    settings = {"num_episodes": 6, "num_envs": 3, "num_workers": 1, "policy_in_workers": True}
    with Evaluator("isaac_recipe:make_env", **settings) as evaluator:
        assert records(evaluator.evaluate(policy)) == records(evaluator.evaluate(policy)) == approach_loop(6)
    assert Path("launches").read_text() == "x"
