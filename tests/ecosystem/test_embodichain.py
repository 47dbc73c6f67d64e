"""EmbodiChain's own point-mass task, policy and evaluator, which run without its simulator."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from embodichain.learning.rl.evaluation import evaluate_episodes
from embodichain.learning.rl.policies import ActorCritic
from tensordict import TensorDict

from rl_eval_callback import Evaluator, evaluate
from tests.fakes import SEED, records

# By its path, since importing its package would import the simulator.
PointMass = runpy.run_path(Path(find_spec("embodichain_tasks").origin).parent / "classic_control/point_mass.py")[
    "PointMassEnv"
]


def seeker(gain):
    """It steers by the goal minus the position."""
    actor = torch.nn.Linear(14, 2, bias=False)
    actor.weight.data = gain * (torch.eye(14)[4:6] - torch.eye(14)[:2])
    return ActorCritic(14, 2, torch.device("cpu"), actor, torch.nn.Linear(14, 1))


def plain_loop(policy, index, rows):
    env, row, rewards = PointMass(rows), index % rows, []
    observations, _ = env.reset(seed=SEED + index - row)
    while True:
        with torch.no_grad():
            action = policy.get_action(TensorDict(obs=observations, batch_size=[rows]), deterministic=True)["action"]
        observations, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward[row].item())
        if terminated[row] or truncated[row]:
            return (sum(rewards), len(rewards)), bool(info["success"][row])


def test_scores_and_successes_are_the_plain_loops():
    policy = seeker(1.4)
    scores, successes = zip(*(plain_loop(policy, index, 4) for index in range(10)), strict=True)
    assert set(successes) == {False, True}
    with Evaluator(PointMass, num_episodes=10, num_envs=4, clip_actions=False) as evaluator:
        for result in (evaluator.evaluate(policy), evaluator.evaluate(policy)):
            assert records(result) == list(scores)
            assert [episode.success for episode in result.episodes] == list(successes)


def test_metrics_are_its_evaluators_when_all_episodes_are_as_long():
    policy = seeker(0.1)
    theirs = evaluate_episodes(policy=policy, env=PointMass(4), num_episodes=4, device="cpu", seed=SEED)
    ours = evaluate(policy, PointMass, num_episodes=4).metrics
    assert "eval/metrics/final_distance" in theirs
    assert {name: ours[name.removeprefix("eval/")] for name in theirs} == pytest.approx(theirs, rel=1e-5)
