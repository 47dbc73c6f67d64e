"""What the second fork server of `tests.forked` imports. Its forks are the workers that only step envs."""

import os
from importlib import import_module

import numpy as np

for name in ("gymnasium", "rl_eval_callback.workers.env_host", "rl_eval_callback.workers.local"):
    import_module(name)


def begin(environment, target, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # Or all forks would draw the same numbers.
    target(*arguments)
