"""The task of a score, in words. Scores are ranked and summarized together only if these words agree."""

import hashlib
import inspect
import re
import sys
from functools import partial
from pprint import pformat
from typing import Any

from rl_eval_callback.checkpoints import stored_settings
from rl_eval_callback.envs.task import Task
from rl_eval_callback.settings import Settings

_MAKE_THE_TASK = ("env_kwargs", "tasks", "reset_options", "max_episode_steps", "stop_on_success")
_LONGEST = 300


def task_of(env: Any, settings: Settings) -> str:
    """The env and the settings that make the task, as text. Seeds and episode counts only sample a task."""
    return _in_words(_written(env, settings))


def recorded_task_of(env: Any, settings: Settings, built: Task | None) -> str:
    """The task as the record holds it: short, and the same in every run of a script.

    It starts with the env that was `built`, since one factory or lambda may build any env, with any arguments.
    """
    values = _lasting(_written(env, settings))
    if "env" in values:
        source, name = values.pop("env"), built.name if built else ""
        is_named = isinstance(source, str | list | dict) and source != name and not str(source).startswith("__main__:")
        values = {"env": name, **({"factory": source} if is_named else {}), **values}
        # Only a registered env knows what it was given. Another's attributes may be drawn anew in each run.
        if built and built.chosen is not None and not is_named and source != name and built.arguments:
            values["built_with"] = built.arguments
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", _in_words(values))
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({digest})"


def _written(env: Any, settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {"env": env} | {name: getattr(settings, name) for name in _MAKE_THE_TASK}
    values["tasks"] = {
        name: {key: each for key, each in task.items() if key != "num_episodes"}
        for name, task in values["tasks"].items()
    }
    return {name: stored_settings.written(name, value) for name, value in values.items() if value}


def _lasting(value: Any) -> Any:
    """The value without lambdas and methods, whose text depends on the class that holds them and not on the task."""
    if type(value) is dict:
        return {key: _lasting(each) for key, each in value.items()}
    if isinstance(value, partial):
        return [_lasting(each) for each in (stored_settings.written("env", value.func), *value.args, value.keywords)]
    return None if inspect.isroutine(value) else value


def _in_words(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={pformat(value, width=sys.maxsize)}" for name, value in values.items())
