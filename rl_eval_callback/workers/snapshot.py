"""A copy of an agent for another process. It holds what the policy can reach, and no more."""

import copyreg
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.copier import Copier
from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.policies.copying.tensors import Borrowed, Loans, Replacements
from rl_eval_callback.policies.isolation import reach_with_parents
from rl_eval_callback.settings.parsers import plain
from rl_eval_callback.support.foreign import is_a, is_library, unwrapped
from rl_eval_callback.support.walking.kinds import is_outside
from rl_eval_callback.support.walking.pruning import can_be_pruned
from rl_eval_callback.support.walking.reach import Reach
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.configuration import policy_globals
from rl_eval_callback.workers.pruning import LeftOut, pruned, stand_in, without_training_hooks
from rl_eval_callback.workers.tensors import local_device, reduce_array, reduce_tensor

_BOUND_TO_THIS_PROCESS = ("ProcessGroup", "generator", "Thread", "TextIOWrapper")


def snapshot(agent: Agent) -> bytes:
    try:
        try:
            return _snapshot(agent)
        except RuntimeError:  # Another thread has changed a container that was being pickled.
            return _snapshot(_detached(agent))
    except Exception as error:
        raise EvalError(
            "The policy or normalizer cannot be copied to another process. Name a smaller part in `policy`, or "
            f"evaluate in-process. ({quote(error)})"
        ) from error


def _snapshot(agent: Agent) -> bytes:
    reach, parents = _reach_of(agent)
    # The module stays behind, unless an override of `train` has to switch the policy in the worker.
    module = nn.ModuleList(parents) if parents else None
    training = replace(agent.training, cores=frozenset())
    parts = agent.policy, agent.normalizer, training, module, agent.episode_metrics, agent.success
    buffer = io.BytesIO()
    _SnapshotPickler(buffer, reach, agent.replacements).dump((*parts, policy_globals(reach)))
    return buffer.getvalue()


def _reach_of(agent: Agent) -> tuple[Reach, tuple[nn.Module, ...]]:
    called = agent.normalizer and agent.normalizer.live
    return reach_with_parents((called, *agent.entry_points(), agent.episode_metrics, agent.success), agent.module)


def _detached(agent: Agent) -> Agent:
    """A private copy of the agent, which no other thread can change."""
    copy = Copier(_reach_of(agent)[0], agent.replacements, Needs())
    normalizer = agent.normalizer
    if isinstance(normalizer, CalledNormalizer):
        normalizer = CalledNormalizer(copy(normalizer.named))
    parts = {name: copy(getattr(agent, name)) for name in ("policy", "module", "episode_metrics", "success")}
    means = tuple(each._replace(array=copy.known(each.array)) for each in agent.training.means)
    return replace(agent, normalizer=normalizer, training=replace(agent.training, means=means), **parts)


def pruned_pickle(value: object, reach: Reach) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, reach).dump(value)
    return buffer.getvalue()


@contextmanager
def opened(payload: bytes) -> Iterator[Agent]:
    """Unpickle a snapshot, with the globals that it reads applied for as long as it is used."""
    *parts, found = pickling.loads(payload, _SnapshotUnpickler)
    with ExitStack() as stack:
        found.apply(stack, imports=True)
        yield Agent(*parts)


class _Pickler(pickling.Pickler):
    """Pickles what the `reach` takes along, and leaves stand-ins for the rest."""

    def __init__(self, file: io.BytesIO, reach: Reach) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._reach = reach
        # A class from the user's script travels whole, and `training_step` would bring along all that it names.
        self._unused_methods = {
            id(member): (base, name)
            for module in reach.modules
            if is_a(module, "LightningModule")
            for base in type(module).__mro__
            if not is_library(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and member not in reach and name not in _NEEDED_TO_UNPICKLE
        }

    def reducer_override(self, value: Any) -> Any:
        if (value.lender if isinstance(value, Borrowed) else type(value)) in (torch.Tensor, nn.Parameter):
            return reduce_tensor(value, self._reach)
        if type(value) is np.ndarray:
            return reduce_array(value, self._reach)
        if isinstance(value, nn.Module | FunctionType) and (inner := unwrapped(value)) is not value:
            return _itself, (inner,)
        if isinstance(value, torch.jit.ScriptModule):
            script = io.BytesIO()
            torch.jit.save(value, script)
            devices = (str(each.device) for each in (*value.parameters(), *value.buffers()))
            return _load_script, (script.getvalue(), next(devices, "cpu"))
        if isinstance(value, torch.device) and value.type != "cpu":  # As in a LightningModule's `self.device`.
            return local_device, (str(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return import_module, (value.__name__,)
        if id(value) in self._unused_methods:
            return _unused_method, self._unused_methods[id(value)]
        if isinstance(value, type | FunctionType | LeftOut):
            return super().reducer_override(value)
        if type(value).__module__ == "_thread" and is_a(value, "lock", "RLock"):
            return _new_lock, ()
        if is_a(value, "DictConfig", "ListConfig"):  # The user's resolvers are registered only here.
            with suppress(Exception):
                return type(value), (plain(value),)
        if is_a(value, *_BOUND_TO_THIS_PROCESS):
            return LeftOut, (f"a {type(value).__name__}",)
        if is_outside(value):
            return _itself, (stand_in(value, self._reach.names),)
        if isinstance(value, nn.Module) or (value in self._reach and hasattr(value, "__dict__")):
            return self._reduce_object(value)
        return super().reducer_override(value)

    def _reduce_object(self, value: Any) -> Any:
        cls: Any = type(value)
        custom = cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
        is_module = isinstance(value, nn.Module)
        if custom or isinstance(value, dict | list | tuple) or (not is_module and is_library(cls.__module__)):
            return super().reducer_override(value)
        # A parametrized module refuses to give its state.
        state = dict(vars(value)) if is_module and nn.utils.parametrize.is_parametrized(value) else value.__getstate__()
        if not isinstance(state, dict):
            return super().reducer_override(value)
        state = without_training_hooks(state) if is_module else dict(state)
        if is_module:
            state.pop("_compiled_call_impl", None)
        if value in self._reach and can_be_pruned(value):
            state = pruned(value, state, self._reach)
        return copyreg.__newobj__, (cls,), state  # type: ignore[attr-defined]


class _SnapshotPickler(_Pickler):
    """A pickler that also puts averaged weights in, and turns the name of a GPU into the worker's own."""

    def __init__(self, file: io.BytesIO, reach: Reach, replacements: Replacements) -> None:
        super().__init__(file, reach)
        self._averages = Loans(replacements)
        self._replacements = replacements

    def persistent_id(self, value: object) -> str | None:
        return value if type(value) is str and value.startswith("cuda:") and value[5:].isdigit() else None

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._replacements:
            return _itself, (self._averages.copy(value),)
        if isinstance(value, torch.jit.ScriptModule) and self._replacements:
            value = Copier(self._reach, self._replacements, Needs())(value)
        return super().reducer_override(value)


class _SnapshotUnpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> str:
        return str(local_device(name))


_NEEDED_TO_UNPICKLE = frozenset({"__new__", "__setstate__", "__getstate__", "__setattr__", "__hash__", "__eq__"})


def _unused_method(owner: type, name: str) -> Any:
    """Its stand-in, unless the worker has the method already. An env there may use the same class, as an opponent."""
    return vars(owner).get(name, LeftOut(f"{owner.__name__}.{name}"))


def _load_script(script: bytes, device: str) -> Any:
    return torch.jit.load(io.BytesIO(script), local_device(device))


def _new_lock() -> Any:
    return threading.RLock()


def _itself(value: Any) -> Any:
    return value
