"""One task's trajectories as a Minari dataset, in a folder that `MINARI_DATASETS_PATH` can name."""

import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.errors import EvalError
from rl_eval_callback.results import Episode
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Tree


def require_minari(folder: Path) -> None:
    """Refuse what would keep every dataset from being saved there."""
    if not all(map(find_spec, ("minari", "h5py", "PIL"))):
        raise EvalError("`--save-episodes` needs Minari. Install this package's `[minari]` extra.")
    if not (existing := next(each for each in (folder, *folder.absolute().parents) if each.exists())).is_dir():
        raise EvalError(f"`--save-episodes` needs a folder, but {existing} is a file.")


def save_dataset(
    folder: Path, name: str, source: EnvSource, played: Iterable[tuple[Episode, Any]], description: str
) -> Path:
    """Save episodes, each with its trajectory. Returns the dataset's own folder, whose name is its id."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    episodes, steps = zip(*((episode, _as_arrays(trajectory)) for episode, trajectory in played), strict=True)
    if "observation" not in steps[0]:
        raise EvalError("Its observations hold no numbers, so there is nothing to save of them.")
    observation_space, action_space, spec = _described(source, steps[0])
    target = _new_version(folder, name)
    try:
        # Not `create_dataset_from_buffers`, which writes only to the folder that an environment variable names.
        data = target.absolute() / "data"  # Minari loses its own files under a relative path.
        storage = MinariStorage.new(data, observation_space, action_space, spec, jpeg_encoding=False)
        storage.update_metadata(
            {"dataset_id": target.name, "minari_version": minari.__version__, "description": description}
        )
        storage.update_episodes(
            _buffer(own, episode.seed, source, observation_space, action_space)
            for episode, own in zip(episodes, steps, strict=True)
        )
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise
    return target


def _new_version(folder: Path, name: str) -> Path:
    """Make the folder of the first version that is free, so that no dataset is ever written over."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, versions = re.sub(r"\W+", "-", name).strip("-") or "episodes", count()
    while True:
        with suppress(FileExistsError):
            (target := folder / f"{stem}-v{next(versions)}").mkdir()
            return target


def _as_arrays(trajectory: Any) -> Tree:
    return trees.moved(trajectory.to_dict(), None)


def _described(source: EnvSource, steps: Tree) -> tuple[gym.Space[Any], gym.Space[Any], EnvSpec | None]:
    """The spaces of one row's observations and actions, and the spec that builds the env again, if there is one."""
    observations: Any
    with ExitStack() as stack:
        stack.callback(source.close, env := source.build(source.settings.seed))
        if (rows := batch_size(env)) is None and isinstance(env, gym.Env):
            env.reset(seed=source.settings.seed, **source.reset_arguments(source.settings.seed))  # It may make them.
            observations, actions, spec = env.observation_space, env.action_space, _spec_of(env)
        else:
            observations = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
            actions, spec = row_action_space(env, rows or 1), None
    return _space_for(steps["observation"], observations), _space_for(steps["action"], actions), spec


def _spec_of(env: Env) -> EnvSpec | None:
    """The env's spec; None if it cannot be written down, as when it holds a function."""
    with suppress(TypeError, ValueError):
        if isinstance(spec := env.spec, EnvSpec) and spec.to_json():
            return spec
    return None


def _space_for(values: Tree, declared: Any) -> gym.Space[Any]:
    """The declared space as far as it describes these values, and else the widest one that does."""
    if isinstance(values, Mapping):
        if isinstance(declared, spaces.Tuple) and len(declared) == len(values):
            return spaces.Tuple(_space_for(values[str(position)], part) for position, part in enumerate(declared))
        parts = declared.spaces if isinstance(declared, spaces.Dict) else {}
        return spaces.Dict({key: _space_for(each, parts.get(key)) for key, each in values.items()})
    shape, dtype = values.shape[1:], values.dtype
    if isinstance(declared, gym.Space) and declared.shape == shape:
        return declared
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype)


def _buffer(steps: Tree, seed: int, source: EnvSource, observation_space: Any, action_space: Any) -> Any:
    """One episode in Minari's form. That has an info for the reset too, which we do not record and fill with zeros."""
    from minari.data_collector import EpisodeBuffer

    observations = trees.map_together(
        lambda before, after: np.concatenate([before[:1], after]), steps["observation"], steps["next_observation"]
    )
    return EpisodeBuffer(
        seed=seed,
        options=source.reset_arguments(seed).get("options"),
        observations=_with_tuples(observations, observation_space),
        actions=_with_tuples(steps["action"], action_space),
        rewards=steps["reward"],
        terminations=steps["terminated"],
        truncations=steps["truncated"],
        infos=trees.map_leaves(lambda each: np.concatenate([np.zeros_like(each[:1]), each]), steps.get("info", {})),
    )


def _with_tuples(values: Tree, space: gym.Space[Any]) -> Tree:
    """The values with tuples where the space has them. A TensorDict holds a tuple's parts under their positions."""
    if isinstance(space, spaces.Tuple):
        return tuple(_with_tuples(values[str(position)], part) for position, part in enumerate(space))
    if isinstance(space, spaces.Dict):
        return {key: _with_tuples(values[key], part) for key, part in space.items()}
    return values
