"""The settings that score a checkpoint: the flags, and for the rest what it stores, as far as that is trusted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from torch import nn

from rl_eval_callback.checkpoints.stored_settings import are_same, is_in_the_script, is_unnamed
from rl_eval_callback.checkpoints.trust import Trust, import_paths, is_same_path
from rl_eval_callback.envs.target import is_target
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning.config import parse
from rl_eval_callback.settings.table import TABLE

_FROM_THE_CHECKPOINT = [name for name, setting in TABLE.items() if setting.flag and setting.flag.overrides_stored]
_COUNTS = ("num_episodes", "max_episode_steps")


@dataclass(frozen=True)
class Merger:
    flags: Mapping[str, Any]
    """The settings from the command line, parsed."""
    trust: Trust
    tell: Callable[[str], None]

    def merge(self, stored: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
        flags = self._flags_for(stored)
        needed = [name for name in _FROM_THE_CHECKPOINT if name not in flags and not _is_displaced(name, stored, flags)]
        for name in needed:
            if is_unnamed(stored, name) and name != "episode_metrics":
                raise EvalError(f"Its `{name}` could not be stored as data or as an import path. Pass {_flag(name)}.")
        if stored.get("env_kwargs") and "env_kwargs" not in (*needed, *flags):
            self.tell("`--env` names another env than the stored one, so the stored `env_kwargs` are left out.")
        values = {name: stored.get(name) for name in needed}
        if "episode_metrics" in needed:
            values["episode_metrics"] = self._importable(stored)
        values = parse(values)
        if "tasks" in values:  # A count on the command line holds for every task.
            tasks = self._chosen(values["tasks"])
            values["tasks"] = {name: _without(task, flags.keys() & _COUNTS) for name, task in tasks.items()}
        self._check(values, module)
        _check_shared_env(values | flags, flags)
        return values | flags

    def _flags_for(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The flags, without those that only point at what is stored."""
        flags, env = dict(self.flags), stored.get("env")
        if is_target(env) and is_same_path(env["_target_"], flags.get("env", "")):
            del flags["env"]
        named, tasks = flags.get("tasks", {}), stored.get("tasks") or {}
        if named and all(task == {"env": name} and name in tasks for name, task in named.items()):
            del flags["tasks"]
        return flags

    def _chosen(self, tasks: dict[str, Any]) -> dict[str, Any]:
        return {name: tasks[name] for name in self.flags.get("tasks", tasks)}

    def _importable(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        functions = stored.get("episode_metrics") or {}
        lost = [name for name, each in functions.items() if each is None or is_in_the_script(each)]
        for name in lost:
            self.tell(
                f"The episode metric {name!r} is left out, since its function could not be stored. Make it a method "
                "of the module, or a function in a file that can be imported."
            )
        return _without(functions, set(lost))

    def _check(self, values: Mapping[str, Any], module: nn.Module) -> None:
        tables = (values, *values.get("tasks", {}).values())
        self.trust.check_envs(table.get("env") for table in tables)
        functions, paths = list(values.get("episode_metrics", {}).values()), list[str]()
        for table in tables:
            paths += import_paths([table.get(name) for name in ("env", "env_kwargs", "reset_options")])
            functions += [table.get(name) for name in ("reset_options", "success", "policy", "normalizer")]
        self.trust.check_paths(paths + [each for each in functions if isinstance(each, str) and ":" in each])
        for name in {"policy", "normalizer"} & values.keys():
            self.trust.check_attribute(name, values[name], module, f"--{name}")
        for path in values.get("episode_metrics", {}).values():
            if not self.trust.covers(path):
                self.trust.check_attribute("episode metric", path.removeprefix("self."), module, "--trust")


def _flag(name: str) -> str:
    flag = f"`--{name.replace('_', '-')}`"
    if name in ("policy", "normalizer"):
        return f"{flag} with an attribute of the module, or with a function of the module as package.module:function"
    return flag


def _is_displaced(name: str, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> bool:
    """Whether a flag for another setting makes this stored one meaningless."""
    if name == "env":
        return _all_have_envs(flags.get("tasks"))
    if name == "env_kwargs":
        is_played = "env" in flags and not _all_have_envs(flags.get("tasks", stored.get("tasks")))
        return is_played and not _alike(stored.get("env"), flags["env"])
    return name == "num_episodes" and isinstance(flags.get("reset_options"), list)


def _alike(stored_env: Any, env: str) -> bool:
    """Whether the stored `env_kwargs` are meant for the env on the command line: the same id, or a factory again."""
    return are_same("env", stored_env, env) or not {str(stored_env), env} & gym.registry.keys()


def _check_shared_env(values: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    tasks = values.get("tasks", {})
    if not _all_have_envs(tasks) and values.get("env") is None:
        raise EvalError("It does not say which env to evaluate on. Pass `--env`.")
    if "env" in flags and _all_have_envs(tasks):
        envs = (task["env"]["_target_"] if is_target(task["env"]) else task["env"] for task in tasks.values())
        if not any(is_same_path(env, flags["env"]) for env in envs):
            raise EvalError("Each task has its own env, so `--env` would not be played. Add `--tasks '{}'` to play it.")


def _all_have_envs(tasks: Mapping[str, Any] | None) -> bool:
    return bool(tasks and all("env" in task for task in tasks.values()))


def _without(table: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
