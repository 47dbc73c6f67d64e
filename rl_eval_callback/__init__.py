"""Evaluate reinforcement-learning policies while they train."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rl_eval_callback import integrations  # noqa: F401 (they register themselves with the core)

if TYPE_CHECKING:
    from rl_eval_callback.actor import Actor, Step
    from rl_eval_callback.checkpoints import load_normalizer, restore_normalizer, restore_policy
    from rl_eval_callback.errors import EvalError
    from rl_eval_callback.evaluator import Evaluator, evaluate
    from rl_eval_callback.lightning.callback import RLEvalCallback
    from rl_eval_callback.results import Episode, EvalResult

__version__ = "0.3.0"  # The build reads it from here.

__all__ = [
    "Actor",
    "Episode",
    "EvalError",
    "EvalResult",
    "Evaluator",
    "RLEvalCallback",
    "Step",
    "evaluate",
    "load_normalizer",
    "restore_normalizer",
    "restore_policy",
]

# Imported on first use: torch and Lightning take seconds, which workers and `--help` should not pay.
_HOMES = {
    "Actor": "actor",
    "Episode": "results",
    "EvalError": "errors",
    "EvalResult": "results",
    "Evaluator": "evaluator",
    "RLEvalCallback": "lightning.callback",
    "Step": "actor",
    "evaluate": "evaluator",
    "load_normalizer": "checkpoints",
    "restore_normalizer": "checkpoints",
    "restore_policy": "checkpoints",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
