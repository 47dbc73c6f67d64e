"""One private copy, from its making to its end."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from types import TracebackType
from typing import Any

import torch
from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.copying.contents import Contents
from rl_eval_callback.policies.copying.scope import Scope
from rl_eval_callback.policies.copying.sealed import SealedCopier
from rl_eval_callback.policies.copying.stand_ins import Needs, Overlooked
from rl_eval_callback.policies.copying.tensors import is_dense
from rl_eval_callback.policies.isolation import Isolation, overrides_train, reach_with_parents
from rl_eval_callback.policies.journal import Journal
from rl_eval_callback.policies.journal.records import WHOLE, Place
from rl_eval_callback.policies.tracing import Trace
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.generators import Generator, kept_generators, seed_generators
from rl_eval_callback.support.trees import is_lazy
from rl_eval_callback.support.walking.code import globals_in
from rl_eval_callback.support.walking.holders import Holder, items_of
from rl_eval_callback.support.walking.structure import Structure


class Original:
    """Some of the user's objects, by the name under which messages show each, ready to be copied."""

    def __init__(
        self, roots: Mapping[str, object], entered: object, isolation: Isolation, needs: Needs, env: Env = None
    ) -> None:
        """`entered` holds the functions and modules that will be called. `env` is the one that they will play."""
        self.roots, self.isolation, self.needs = roots, isolation, needs
        self.reach, self.parents = reach_with_parents((*roots.values(), entered), isolation.module, needs.names)
        self.scope = Scope(self.reach, env)
        isolation.include(self.reach)
        live = self.scope.live.arrays() if self.scope.live else ()
        if any(id(each) in isolation.replacements for each in live):
            raise EvalError(
                "The policy reaches the module's weights through a global, a closure or a class attribute in a method "
                "such as `__call__`, so we cannot play their average. Keep the network in an attribute of the policy."
            )


class PrivateCopy(ExitStack):
    """A copy of an `Original`, in eval mode. Closing it undoes what was written to the few things that are live."""

    def __init__(self, original: Original) -> None:
        super().__init__()
        self._original, self._isolation = original, original.isolation
        self._copier = copier = SealedCopier(
            original.reach, original.scope, self._isolation.replacements, original.needs
        )
        self.logs: set[Place] = set()
        """The user's own lists that the policy adds to. They are handed what the scored calls have added."""
        self.callback(self._let_go)
        self.push(self._conclude)
        *values, parents = copier((*original.roots.values(), original.parents))
        self.roots: dict[str, Any] = dict(zip(original.roots, values, strict=True))
        self._adopted: set[int] = set()
        try:
            self._enter_eval_mode(parents)
        except BaseException:
            self.close()
            raise
        copier.on_late_copy = self._include

    def start_from_here(self) -> None:
        """Walk the copy, and make its present state the one that the journal rewinds to."""
        self.structures = {name: Contents({name: root}, self._copier) for name, root in self.roots.items()}
        self.generators: list[Generator] = [each for part in self.structures.values() for each in part.generators]
        if self.generators:  # That of a shared env's action space is training's own.
            self.enter_context(kept_generators(self.generators))
        self.journal = journal = Journal(self._original.scope.counters(), self._is_saved_late)
        for structure in self.structures.values():
            journal.add(structure.to_journal())
        self._copier.loans.on_write = journal.before_write
        self.callback(journal.restore, self._is_to_undo)

    def walked_again(self, name: str) -> Contents:
        return Contents({name: self.roots[name]}, self._copier)

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        try:
            with Trace(self._copier.loans.before_write, self._adopt) as trace:
                yield trace
        except Exception as error:
            self.take_the_blame(error)
            raise

    def take_the_blame(self, error: BaseException) -> None:
        """Raise `Overlooked` if the error came from a write to a borrowed array, so that the next copy owns it."""
        if self._copier.borrows_arrays and "read-only" in str(error):
            self._original.needs.copies_all_arrays = True
            raise Overlooked

    def seed(self, seed: int) -> None:
        seed_generators(seed, self.generators)

    def counterpart(self, value: object) -> object:
        """What stands for one of the user's objects in the copy."""
        return self._copier.known(value)

    def original_of(self, module: nn.Module) -> nn.Module:
        return self._copier.modules.get(id(module), (module, module))[1]

    def is_named(self, name: str) -> bool:
        return name in self._original.reach.names

    def is_live(self, value: object) -> bool:
        return self._original.scope.is_live(value)

    def owns(self, place: Place) -> bool:
        """Whether the place is the copy's alone, so that no code of training's sees what is written there."""
        return not self._is_to_undo(place.record.holder)

    def may_be_users_log(self, place: Place) -> bool:
        """Whether it is a list or a set that a function closes over. A method's global is the policy's own."""
        contents = place.record.contents
        is_loose = place.key is WHOLE and place.is_loose and isinstance(contents, list | set)
        return is_loose and place.name.partition("[")[0] not in self._globals_of_methods

    def hand_over_logs(self) -> None:
        originals = self._copier.originals() if self.logs else {}
        for place in self.logs:
            contents = place.record.contents
            if isinstance(log := originals.get(id(contents)), set):
                log.update(contents - set(place.saved))
            elif log is not None:
                log.extend(items_of(contents)[len(place.saved) :])
            place.record.saved[WHOLE] = place.read()
        self.logs.clear()

    @cached_property
    def _globals_of_methods(self) -> set[str]:
        members = {id(each) for cls in self._original.reach.classes for each in vars(cls).values()}
        methods = (each for each in self._original.reach.functions if id(each) in members)
        return {name for method in methods for name in globals_in(method.__code__)}

    def _is_saved_late(self, holder: Holder) -> bool:
        """Whether the journal waits for a write before it saves the values."""
        tensor = holder.contents
        if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):  # Making its first values is no write to undo.
            return False
        if self._copier.loans.is_borrowed(tensor):
            return True
        return isinstance(tensor, nn.Parameter) and (self.is_live(tensor) or not is_dense(tensor))

    def _enter_eval_mode(self, parents: Iterable[nn.Module]) -> None:
        live, was_training = self._original.scope.live, self._isolation.was_training
        pairs = list(self._copier.modules.values())
        modules = (*parents, *(module for module, _ in pairs), *(live.modules if live else ()))
        if switching := list({id(each): each for each in modules if overrides_train(each)}.values()):
            for module, original in pairs:
                module.training = was_training(original)
            self.start_from_here()
            with self.trace():
                for module in switching:
                    # A parent's call may have switched it already, and a second one may merge a LoRA layer twice.
                    if module.training or (self.is_live(module) and was_training(module)):
                        with suppress(NotImplementedError):  # An exported module has no modes.
                            module.train(False)
        for module, _ in pairs:
            if module.training:
                module.training = False
        self.start_from_here()

    def _include(self, value: object) -> None:
        """Let the journal watch something that only running the policy has revealed."""
        structure = self._last_structure
        holders, modules = len(structure.holders), len(structure.modules)
        structure.add(value, type(value).__name__)
        for module in structure.modules[modules:]:
            if self._isolation.was_training(self.original_of(module)):
                module.eval()
        self.journal.add(holder._replace(near=False) for holder in structure.to_journal(holders))

    def _adopt(self, module: nn.Module) -> None:
        """Watch a module that is about to run, if the copy does not hold it. It came through something shared."""
        if id(module) not in self._copier.modules and not any(module in each for each in self.structures.values()):
            self._isolation.hold_in_eval_mode(module.modules())
            holders = Structure({type(module).__name__: module}, through_code=False).holders
            holders = [each for each in holders if not isinstance(each.contents, nn.Parameter)]
            self._adopted.update(id(each.contents) for each in holders)
            self.journal.add(holders)

    def _is_to_undo(self, holder: Holder) -> bool:
        is_live = id(holder.contents) in self._adopted or self._last_structure.is_live(holder)
        return is_live and not any(holder.contents is place.record.contents for place in self.logs)

    @property
    def _last_structure(self) -> Contents:
        return next(reversed(self.structures.values()))

    def _let_go(self) -> None:
        self._copier.close()
        for name in vars(self).keys() - vars(ExitStack()).keys():
            delattr(self, name)

    def _conclude(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        if kind is None or issubclass(kind, EvalError):  # Not if the episodes are to be played again.
            self.hand_over_logs()
        if kind is None and self._copier.loans.was_bypassed():
            raise EvalError(
                "The policy has written to its weights in mid-episode through a function such as `torch.add(out=...)`, "
                "which has changed training's own. Write with a method of the tensor, such as `add_`."
            )
