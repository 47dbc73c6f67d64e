"""The part of an untrusted checkpoint that the user's module may be given."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from rl_eval_callback.checkpoints.trust import Trust
from rl_eval_callback.cli.reviving import revived
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning.config import hparam_stem, settings_table
from rl_eval_callback.support.foreign import is_a

HPARAM_KEYS = ("hparams", "module_arguments", "hyper_parameters")
"""The keys under which a checkpoint may hold hparams. Lightning reads all three, the later over the earlier."""
_NOT_THE_MODULES = ("callbacks", "lr_schedulers", "loops", "datamodule_hyper_parameters", "datamodule_hparams_type")
_LEFT_OUT = (*HPARAM_KEYS, "hparams_type", "optimizer_states")


def hparams_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for key in HPARAM_KEYS for name, value in _table(checkpoint.get(key)).items()}


def vetted(raw: Mapping[str, Any], trust: Trust, prefix: str, env_flag: str | None, has_hook: bool) -> dict[str, Any]:
    """Make a safe checkpoint from a `raw` one, which still has its stand-ins.

    `has_hook` says that the module reads the checkpoint in `on_load_checkpoint`.
    """
    tables = {key: revived(raw[key]) for key in HPARAM_KEYS if key in raw}
    hparams = hparams_of(tables)
    if not trust.covers(hparams.get("_instantiator")):
        hparams.pop("_instantiator", None)
        hparams.pop("_class_path", None)
    _vet_envs(hparams, hparam_stem(prefix), trust, env_flag)
    trust.check_values(hparams)
    checkpoint: dict[str, Any] = {"hyper_parameters": hparams, "optimizer_states": []}
    if "hparams_type" in raw:  # Lightning calls it, so it is never the file's to choose.
        table = tables.get("hyper_parameters")
        checkpoint["hparams_type"] = type(table) if is_a(table, "DictConfig") else AttributeDict
    for key in (key for key in raw if key not in _LEFT_OUT):
        if key in _NOT_THE_MODULES:
            checkpoint |= _sifted({key: raw[key]}, trust)
        elif key == "state_dict" or has_hook:
            checkpoint |= _checked({key: raw[key]}, trust)
        else:  # An object is refused here too, but an import path that nobody reads can be left out.
            checkpoint |= _sifted(revived({key: raw[key]}), trust)
    return checkpoint


def _checked(value: Any, trust: Trust) -> Any:
    value = revived(value)
    trust.check_values(value)
    return value


def _sifted(table: Mapping[Any, Any], trust: Trust) -> dict[Any, Any]:
    """The table without the entries that would be refused."""
    kept: dict[Any, Any] = {}
    for key, value in table.items():
        with suppress(EvalError):
            if type(value) is dict:
                kept[_checked(key, trust)] = _sifted(value, trust)
            else:
                kept |= _checked({key: value}, trust)
    return kept


def _vet_envs(hparams: dict[str, Any], stem: str, trust: Trust, env_flag: str | None) -> None:
    """Refuse untrusted envs in our own hparams, which the constructor may build, or put `--env` in their place."""
    for table, key in _places(hparams, stem, "env"):
        if _is_path(env := table[key]) and not trust.may_build(env):
            table[key] = env_flag or env
            trust.check_envs([table[key]])
    for table, key in _places(hparams, stem, "tasks"):
        tasks = table[key]
        tasks = _table(tasks).values() or (tasks if isinstance(tasks, Sequence) else ())
        trust.check_envs(filter(_is_path, (_table(task).get("env", task) for task in tasks)))


def _places(hparams: dict[str, Any], stem: str, setting: str) -> Iterator[tuple[MutableMapping[Any, Any], str]]:
    """Each spelling of one setting that is in use, also inside a lone `cfg`."""
    tables: Any = settings_table(stem, hparams)
    for table in getattr(tables, "maps", [tables]):
        spellings = (table, f"{stem}_{setting}"), (table, f"{stem}.{setting}"), (_table(table.get(stem)), setting)
        yield from ((holder, key) for holder, key in spellings if key in holder)


def _is_path(env: object) -> bool:
    return isinstance(env, str) and not {".", ":"}.isdisjoint(env)


def _table(value: Any) -> MutableMapping[Any, Any]:
    if isinstance(value, MutableMapping):
        return value
    return vars(value) if isinstance(value, Namespace | SimpleNamespace) else {}
