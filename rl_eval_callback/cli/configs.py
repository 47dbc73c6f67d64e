"""OmegaConf configs as data: references to other keys are followed, and no resolver runs.

What comes out holds no interpolation that could run a resolver or spell an import path later. In its place is text
that starts with `UNRESOLVED`.
"""

import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from rl_eval_callback.checkpoints.checkpoint_files import Pickled
from rl_eval_callback.errors import EvalError

UNRESOLVED = "<unresolved>{"

_REFERENCE = re.compile(r"\$\{[^${}:]*\}")
_STARTS_WITH_ITS_ONLY_REFERENCE = re.compile(r"\$\{[\w.]+\}[^$:]*")

Revive = Callable[[Any], Any]


def harmless(text: str) -> str:
    """Defuse the interpolations in text outside a config, which a constructor may yet put into one.

    Text such as `${root}/runs` stays: any module that it names is named by `root`, which is checked on its own.
    """
    return text if _STARTS_WITH_ITS_ONLY_REFERENCE.fullmatch(text) else _defused(text)


def is_config(value: object) -> bool:
    return isinstance(value, Pickled) and value.name.startswith("omegaconf.") and value.name.endswith("Config")


def rebuilt(config: Pickled, revive: Revive) -> Any:
    """Build a real config from its stand-in. `revive` builds the values that are not text."""
    if find_spec("omegaconf") is None:
        raise EvalError("It holds an OmegaConf config. Install `omegaconf`.")
    return _create(_resolved(_with_parents(config, revive)))


def _create(content: Any, parent: Any = None) -> Any:
    from omegaconf import OmegaConf

    if not isinstance(content, dict | list | tuple):  # A config may be None, or missing.
        return _defused(content) if isinstance(content, str) else content
    return OmegaConf.create(content, parent=parent, flags={"allow_objects": True})


def _with_parents(config: Pickled, revive: Revive) -> Any:
    """Build a config with those above it. A part is pickled along with the whole, to which its references lead."""
    parent = config.state.get("_parent")
    while parent is not None and not is_config(parent):
        parent = parent.state.get("_parent")
    return _create(_content(config, revive), parent and _with_parents(parent, revive))


def _content(node: Any, revive: Revive) -> Any:
    if isinstance(node, Pickled) and node.name.startswith("omegaconf."):
        content = _content(node.state["_val" if "_val" in node.state else "_content"], revive)
        return tuple(content) if node.name.endswith("TupleConfig") and isinstance(content, list) else content
    if type(node) is dict:
        return {revive(key): _content(item, revive) for key, item in node.items()}
    if type(node) in (list, tuple):
        return [_content(item, revive) for item in node]
    if type(node) is str:
        return _defused(node) if _may_call_a_resolver(node) else node
    return revive(node)


def _may_call_a_resolver(text: str) -> bool:
    while _REFERENCE.search(text):  # From the inside out, as in `${sizes.${name}}`.
        text = _REFERENCE.sub("", text)
    return "${" in text


def _resolved(value: Any) -> Any:
    """Follow the references key by key. `OmegaConf.resolve` works in place, and would read its own results again."""
    from omegaconf import OmegaConf

    if not OmegaConf.is_config(value):
        return _defused(value) if isinstance(value, str) else value
    written: Any = OmegaConf.to_container(value, resolve=False)
    if isinstance(written, dict):
        return {key: _item(value, key, text) for key, text in written.items()}
    return type(written)(_item(value, index, text) for index, text in enumerate(written))


def _item(config: Any, key: Any, written: Any) -> Any:
    from omegaconf.errors import OmegaConfBaseException

    try:
        return _resolved(config[key])
    except OmegaConfBaseException:  # It is missing, or refers to a key that is.
        return _resolved(written)


def _defused(text: str) -> str:
    return text.replace("${", UNRESOLVED)
