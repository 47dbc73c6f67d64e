"""Is the evaluation env the training env's task, and are a vector env's rows one task?"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import wraps
from typing import Any

from rl_eval_callback.envs.batch import LocalEnvs
from rl_eval_callback.envs.layers import all_layers, core_of, env_name, remote_envs, sub_envs
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.task import Task, arguments_in, arguments_of
from rl_eval_callback.envs.wrappers import InputWrapper
from rl_eval_callback.errors import Finding
from rl_eval_callback.settings import Settings
from rl_eval_callback.support.foreign import Env, defining_class, signature_of
from rl_eval_callback.support.libraries import integrations


class _Constructing(BaseException):
    pass


def with_chosen_arguments(ours: Task, source: EnvSource, env: Env) -> Task:
    """Add to our task which constructor arguments the factory passes, by running it up to that constructor.

    An env without a spec does not show this. `Env()`, a mistake, and `Env(width=1)`, a held-out variant, may build the
    same env.
    """
    training, cls = Task.of(env), type(all_layers(env, rows=1)[-1])
    lacks = ours.name == training.name and training.arguments.keys() - ours.arguments.keys()
    if not lacks or ours.chosen is not None or source.factory is None:
        return ours
    owner: Any = defining_class(cls, "__init__")
    constructor, thread = owner.__init__, threading.get_ident()

    @wraps(constructor)
    def stop(*arguments: Any, **keywords: Any) -> None:
        if threading.get_ident() == thread:
            raise _Constructing(*signature_of(constructor).bind(*arguments, **keywords).arguments)
        constructor(*arguments, **keywords)  # A collector may be building an env meanwhile.

    try:
        owner.__init__ = stop
        with suppress(Exception):
            source.close(source.build(source.settings.seed))
    except _Constructing as given:
        return replace(ours, chosen=frozenset(given.args))
    finally:
        owner.__init__ = constructor
    return ours


def other_task(ours: Task, trainings: tuple[Task, ...], has_normalizer: bool, settings: Settings) -> Finding | None:
    """Find what training's env has and ours merely lacks. What the evaluation side sets is taken to be on purpose."""
    if settings.clip_actions:  # We then do that wrapper's job.
        ours = replace(ours, wrappers=(*ours.wrappers, InputWrapper("ClipAction", certain=True)))
    lacks = [_what_is_lacking(ours, training, has_normalizer) for training in trainings]
    return Finding("training_task", str(lacks[0])) if lacks and all(lacks) else None


def lacking(ours: Task, training: Task) -> list[str]:
    """The names of the wrappers that `training` has more of."""
    return list(Counter(each.name for each in training.wrappers) - Counter(each.name for each in ours.wrappers))


def _what_is_lacking(ours: Task, training: Task, has_normalizer: bool) -> str | None:
    # A name may hold statistics, in brackets. Training's has none while they cannot be read.
    with_statistics = {each.name.partition("(")[0] for each in ours.wrappers if "(" in each.name}
    absent = [name for name in lacking(ours, training) if name not in with_statistics]
    for wrapper in training.wrappers:
        if not has_normalizer and wrapper.name in absent and any(e.needs_naming(wrapper.name) for e in integrations()):
            return (
                f"The training env has {wrapper.name.partition('(')[0]}, with statistics that the evaluation env "
                "lacks. Name that env in `normalizer`, with the transform outside any SerialEnv or ParallelEnv."
            )
        if wrapper.normalizes and any(each.name == wrapper.name and not each.normalizes for each in ours.wrappers):
            return f"The evaluation env's {wrapper.name} and `normalizer` would both normalize. Leave one of them out."
    wrappers = [each for each in training.wrappers if each.certain and each.name in absent]
    wrappers = [each for each in wrappers if not (has_normalizer and each.normalizes)]
    missing = list(dict.fromkeys(each.name for each in wrappers))
    if ours.name == training.name and ours.chosen is not None:
        own = ours.chosen | ours.arguments.keys()
        missing += [f"{name}={value}" for name, value in training.arguments.items() if name not in own]
    if not missing:
        return None
    normalizers, fixes, meant = sum(each.normalizes for each in wrappers), [], ""
    if len(missing) > normalizers:
        fixes.append("pass the factory that builds the training env as `env`")
    if normalizers:
        fixes.append("name the training env in `normalizer`")
    if any("=" in each for each in missing):
        meant = " To evaluate with another value on purpose, give it in `env_kwargs`."
    return (
        f"The training env has {', '.join(missing)}, which the evaluation env lacks, so the score would be wrong. To "
        f"fix it, {', and '.join(fixes)}.{meant}"
    )


def unequal_row_tasks(envs: LocalEnvs, episodes: int) -> Finding | None:
    """Find a vector env whose rows are different tasks, and would not be played equally often."""
    if episodes % envs.rows == 0:
        return None
    tasks = _tasks_of_rows(envs.env)
    rows, extra = Counter(tasks), Counter(tasks[: episodes % envs.rows])
    if len({extra[task] / count for task, count in rows.items()}) > 1:
        return Finding(
            "row_tasks",
            f"The vector env's {envs.rows} rows are {len(rows)} different tasks, and {episodes} episodes would play "
            f"some more often than others. Pass `num_episodes={-(-episodes // envs.rows) * envs.rows}`.",
        )
    return None


def _tasks_of_rows(vector: Env) -> list[str]:
    def task_of(env: Env) -> str:
        return repr((env_name(env), arguments_of(core_of(env))))

    def task_built_by(build: Callable[[], Env]) -> str:
        with closing(build()) as env:
            return task_of(env)

    remote = remote_envs(vector)
    if remote is None or not remote.has("spec"):
        return list(map(task_of, sub_envs(vector)))
    specs, builders = remote.specs(), getattr(remote.vector, "env_fns", ())
    if not all(specs) and len(set(map(id, builders))) > 1:  # Only a copy in this process shows its arguments.
        with suppress(Exception):
            return list(map(task_built_by, builders))
    named = zip(specs, remote.call("__str__"), strict=True)
    return [repr((spec.id, arguments_in(spec))) if spec else name.rpartition("<")[2] for spec, name in named]
