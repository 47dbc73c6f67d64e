"""What `epsilon`, `stop_on_success` and `trajectories` cost, on an env so cheap that our own work shows.

Run `python -m benchmarks.optional_settings`. That they cost nothing when off is shown by `benchmarks.versions`.
"""

import warnings
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import torch

from benchmarks.timing import in_turns, ms, ratio
from rl_eval_callback import Evaluator

SETTINGS = {
    "all off": {},
    "epsilon=0.05": {"epsilon": 0.05},
    "stop_on_success": {"stop_on_success": True},
    "trajectories": {"trajectories": True},
}


class NeverSucceeds(gym.Wrapper):
    """Reports at each step that it has not, so that every episode keeps its length."""

    def step(self, action):
        return *self.env.step(action)[:4], {"success": False}


def pendulum():
    return NeverSucceeds(gym.make("Pendulum-v1"))


def run(rounds):
    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1), torch.nn.Tanh())
    print("Optional settings, for 32 episodes of Pendulum")
    with ExitStack() as stack:
        evaluators = {name: stack.enter_context(Evaluator(pendulum, **own)) for name, own in SETTINGS.items()}
        seconds = in_turns({name: partial(each.evaluate, policy) for name, each in evaluators.items()}, rounds)
    for name, own in seconds.items():
        print(f"  {name:28} {ms(own):7.1f} ms, {ratio(own, seconds['all off']):.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(rounds=15)
