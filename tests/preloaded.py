"""What the fork server of `tests.forked` imports, so that no process forked from it has to."""

import gc
from importlib import import_module

gc.disable()  # Imports make little garbage, and searching for it would take a quarter of their time.
for name in (
    "torch",  # Before NumPy, as in the tests' own process.
    "lightning",
    "tensordict",
    "omegaconf",  # Lightning imports these two once it is used.
    "hydra",
    "hypothesis.strategies",
    "rl_eval_callback.evaluator",
    "rl_eval_callback.lightning.callback",
    "rl_eval_callback.workers.policy_host",
    "tests.forked",
):
    import_module(name)
gc.freeze()
gc.enable()
