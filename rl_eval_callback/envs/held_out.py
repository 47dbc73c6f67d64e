"""Are the starts of a held-out evaluation really other than those that checkpoints were picked on?"""

from rl_eval_callback.envs.replay import Copy
from rl_eval_callback.errors import Checks

_STARTS_TO_COMPARE = 6
_ADVICE = "so this score is not held out. Give the env, or `reset_options`, other starts for it."


def compare_sequence(usual: list[int], held_out: list[int], checks: Checks) -> None:
    """Each start is given by a digest of its observation."""
    seen = set(usual)
    if count := sum(start in seen for start in held_out):
        checks.note(
            f"{count} of the {len(held_out)} held-out starts are also those of the fit's evaluations, {_ADVICE}"
        )


def compare_seeds(copy: Copy, usual: range, held_out: range, checks: Checks) -> None:
    seeds = zip(usual[:_STARTS_TO_COMPARE], held_out, strict=False)
    if all(copy.start(one) == copy.start(other) for one, other in seeds):
        checks.note(f"The held-out seeds give the same starts as those of the fit's evaluations, {_ADVICE}")
