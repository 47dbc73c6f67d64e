"""Progress of a long evaluation, by episode and step, so that a hovering agent does not look like a hang."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rl_eval_callback.support.foreign import is_lightnings

QUIET_S = 2.0

Show = Callable[[int, int], None]


@contextmanager
def progress_bar(episodes: int, label: str = "eval", beside: Any = None) -> Iterator[Show]:
    """A bar that appears once the evaluation has lasted a while: `beside` Lightning's, or else only on a terminal."""
    appears = time.monotonic() + QUIET_S
    show: Show | None = None

    def on_progress(finished: int, step: int) -> None:
        nonlocal show
        if time.monotonic() >= appears:
            open_bar = _rich if is_lightnings(beside, "RichProgressBar") else _tqdm
            show = show or open_bar(episodes, label, beside, stack)
            show(finished, step)

    with ExitStack() as stack:
        yield on_progress


def _tqdm(episodes: int, label: str, beside: Any, stack: ExitStack) -> Show:
    from tqdm.auto import tqdm

    # On the same stream as Lightning's, or tqdm would not keep their lines apart.
    file, disable = (sys.stderr, None) if beside is None else (sys.stdout, False)
    layout = "{desc}: {n}/{total} episodes |{bar}| {elapsed}{postfix}"
    bar = stack.enter_context(
        tqdm(total=episodes, desc=label, leave=False, file=file, disable=disable, bar_format=layout)
    )

    def show(finished: int, step: int) -> None:
        bar.n = finished
        bar.set_postfix_str(f"step {step}")

    return show


def _rich(episodes: int, label: str, beside: Any, stack: ExitStack) -> Show:
    progress = beside.progress
    if progress is None:
        return lambda finished, step: None
    # Hidden and used again, never removed: Lightning finds its own tasks by their place in the list.
    task = next((each.id for each in progress.tasks if each.fields.get("evaluates") == label), None)
    task = progress.add_task(label, evaluates=label) if task is None else task
    progress.reset(task, total=episodes, visible=True)
    stack.callback(progress.update, task, visible=False)
    return lambda finished, step: progress.update(
        task, completed=finished, description=f"{label}, step {step}", refresh=True
    )
