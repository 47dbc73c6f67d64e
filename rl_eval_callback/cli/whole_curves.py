"""What `--plot` draws with `--module`: a run's record, which has every evaluation and not just those that were kept."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_eval_callback.checkpoints import checkpoint_files, stored_settings
from rl_eval_callback.checkpoints.formats import stored_states
from rl_eval_callback.checkpoints.trust import is_same_path
from rl_eval_callback.cli.loading import Loader
from rl_eval_callback.cli.report import curves_under, find_records, read_records
from rl_eval_callback.cli.runs import Run, Tell, chosen_prefix
from rl_eval_callback.envs.target import is_target
from rl_eval_callback.errors import EvalError
from rl_eval_callback.reporting.record import FILE_NAME

_LEAVE_THE_SCORE_ALONE = {"num_workers", "policy_in_workers", "backend", "worker_timeout", "keep_envs", "skip_checks"}


def whole_curves(runs: Sequence[Run], paths: Iterable[str], loader: Loader, tell: Tell) -> list[Run]:
    """Give each run the scores of its record. One without a record, or played in another way, stays as it is."""
    folders = [Path(path).resolve() for path in paths]
    urls = [url for folder in folders if folder.is_dir() for url in find_records(str(folder))]
    above = (folder / FILE_NAME for run in runs for folder in run.scores[-1].path.resolve().parents[:2])
    records, _ = read_records(dict.fromkeys([*urls, *(str(each) for each in above if each.exists())]), tell)
    states = [_state_if_played_as_stored(run, loader, tell) if records else None for run in runs]
    prefixes = {state["prefix"] for state in states if state}
    curves = [curve for prefix in prefixes for curve in curves_under(records, prefix, tell)]
    drawn: dict[int, Run] = {}  # By identity, since a resume may have left checkpoints of one curve in two folders.
    for run, state in zip(runs, states, strict=True):
        fit = state and state.get("fit")
        its = [curve for curve in curves if fit in dict(curve.fit.lineage)]
        for curve in its:
            scores = [replace(scored, task=run.task) for scored in curve.scores]
            if id(curve) not in drawn or fit == curve.fit.lines[0].fit:
                drawn[id(curve)] = Run(run.group, run.folder, scores, run.metric)
        if not its:
            drawn[id(run)] = run
    return list(drawn.values())


def _state_if_played_as_stored(run: Run, loader: Loader, tell: Tell) -> Mapping[str, Any] | None:
    """Our state in the run's last checkpoint; None if it has none, or if a flag changes what is played."""
    with suppress(EvalError, KeyError):  # It opens only with `--trust-all`, or was saved without the callback.
        checkpoint = checkpoint_files.read(run.scores[-1].path, "")
        states = stored_states(checkpoint)
        state = states[chosen_prefix(loader.prefix, states)]
        flags = [name for name, value in loader.flags.items() if _changes(name, value, state["settings"])]
        if any(name in checkpoint.get("hyper_parameters", ()) for name in loader.arguments):
            flags.append("module_kwargs")
        if not flags:
            return state
        flag = flags[0].replace("_", "-")
        tell(f"`--{flag}` changes what is played, so the figure shows the checkpoints and not the recorded curves.")
    return None


def _changes(name: str, flag: Any, stored: Mapping[str, Any]) -> bool:
    """Whether a flag changes a stored setting. It does not if it repeats that, or names what could not be stored."""
    was = stored[name]["_target_"] if is_target(stored.get(name)) else stored.get(name)
    if name in _LEAVE_THE_SCORE_ALONE or stored_settings.is_unnamed(stored, name):
        return False
    return not is_same_path(was, flag) if isinstance(flag, str) else bool(was != stored_settings.written(name, flag))
