"""How long saving a scored checkpoint takes, and how large it is, beside another version of the package.

Run `python -m benchmarks.saving FOLDER`, where the folder holds only the other `rl_eval_callback`.
"""

import gc
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks.timing import ms, ratio
from benchmarks.versions import side_by_side

ROUNDS = 40


def workloads():
    """Each gives a module, and the callback's settings."""
    from collections import deque

    import gymnasium as gym
    import lightning as L
    import numpy as np
    import torch
    from torch import nn

    class Moments:
        def __init__(self):
            self.mean, self.count = np.zeros(3, np.float32), 0

        def normalize(self, obs):
            return obs - torch.tensor(self.mean)

    class Agent(L.LightningModule):
        def __init__(self, *widths, transitions=0):
            super().__init__()
            pairs = zip((3, *widths), (*widths, 1), strict=True)
            self.net, self.moments = nn.Sequential(*(nn.Linear(*each) for each in pairs)), Moments()
            self.replay = deque((np.zeros(3), 0.0, False) for _ in range(transitions))

        def forward(self, obs):
            return self.net(self.moments.normalize(obs))

        def training_step(self, batch, batch_idx):
            self.moments.mean += 0.1
            return self.net(torch.ones(3)).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class Cameras(gym.Env):
        camera = gym.spaces.Box(0, 1, (3, 224, 224))
        observation_space, action_space = gym.spaces.Dict(top=camera, wrist=camera), gym.spaces.Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            self.observation_space.seed(seed)
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), float(action[0]), False, False, {}

    class Sees(Agent):
        def forward(self, obs):
            return super().forward((obs["top"] + obs["wrist"]).mean((2, 3)))

    pendulum = {"env": "Pendulum-v1", "max_episode_steps": 200}
    return {
        "64x64": lambda: (Agent(64, 64), pendulum),
        "64x64, a named normalizer": lambda: (Agent(64, 64), pendulum | {"policy": "net", "normalizer": "moments"}),
        "256x256 and a replay buffer": lambda: (Agent(256, 256, transitions=100_000), pendulum),
        "100 layers": lambda: (Agent(*[64] * 100), pendulum),
        "13M weights": lambda: (Agent(*[2048] * 4), pendulum | {"max_episode_steps": 20}),
        "13M weights, two cameras": lambda: (Sees(*[2048] * 4), {"env": Cameras, "max_episode_steps": 5}),
    }


def serve(folder, pipe):
    """Saves each workload that it is sent the name of, with the package in that folder."""
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    import lightning as L

    import rl_eval_callback

    assert Path(rl_eval_callback.__file__).is_relative_to(folder)
    table, latest = workloads(), None
    pipe.send(list(table))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "a.ckpt")
        for name in iter(pipe.recv, None):
            if name != latest:
                module, settings = table[latest := name]()
                evaluation = rl_eval_callback.RLEvalCallback(num_episodes=8, clip_actions=True, **settings)
                trainer = L.Trainer(max_steps=2, callbacks=[evaluation], accelerator="cpu", **quiet)
                trainer.fit(module, range(2))
                gc.collect()
            started = time.perf_counter()
            trainer.save_checkpoint(path)
            pipe.send((time.perf_counter() - started, path.stat().st_size))


def compare(name, pipes):
    seconds, sizes = {pipe: [] for pipe in pipes}, {}
    for _ in range(ROUNDS // 2 + 1):
        for pipe in (*pipes, *reversed(pipes)):
            pipe.send(name)
            taken, sizes[pipe] = pipe.recv()
            seconds[pipe].append(taken)
    (ours, theirs), (size, their_size) = (each[2:] for each in seconds.values()), sizes.values()
    more = (size - their_size) / 1e6
    print(f"  {name:30} {ms(ours):7.1f} ms, {ratio(ours, theirs):.2f}x the other's time, {more:+.3f} MB", flush=True)


if __name__ == "__main__":
    side_by_side(serve, compare, *sys.argv[1:])
