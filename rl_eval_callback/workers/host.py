"""A worker that holds envs. It builds them from a blueprint, and keeps them until a later one says otherwise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from rl_eval_callback.checks.of_envs import checked_provider
from rl_eval_callback.rollout.providers import LocalProvider
from rl_eval_callback.support.entries import Entries, Path, Watch, differing
from rl_eval_callback.support.libraries import has_single_use_simulator
from rl_eval_callback.workers import scout
from rl_eval_callback.workers.blueprint import Blueprint, Sources
from rl_eval_callback.workers.environment import set_variables
from rl_eval_callback.workers.globals import import_what_works
from rl_eval_callback.workers.serving import Server
from rl_eval_callback.workers.watched import Change


class Host(Server, ABC):
    def __init__(self, send: Callable[[bytes], object]) -> None:
        super().__init__(send)
        self.providers: dict[str | None, LocalProvider] = {}
        self._blueprint: Blueprint | None = None
        self._pickled = b""
        self._settings = ExitStack()
        """Holds the trainer's settings in this process."""
        self._watch = Watch({})
        self._scouted: set[Path] | None = None

    @abstractmethod
    def use(self, sources: Sources) -> None:
        """Get ready to serve these sources. It is called once, when the providers have been made."""

    def load(self, pickled: bytes) -> None:
        """From now on, build envs from this blueprint."""
        if (old := self._blueprint) is not None:  # First, since unpickling a script's class again sets its attributes.
            self._watch.note_own(self._entries(old))
        new = Blueprint.opened(pickled)
        change = Change.CERTAIN if old is None else Change.of(self._watch.foreign(differing(old.entries, new.entries)))
        if old is not None and change is Change.NONE:
            set_variables(new.globals.variables, self._settings)  # The witness sees whether they matter.
            self._watch.restart(self._entries(old))
            return
        sources = {name: replace(each, configure=self._configure) for name, each in new.sources.items()}
        for name, provider in self.providers.items():
            provider.outdate(sources[name], is_certain=change is Change.CERTAIN)
        self._settings.close()  # One that is no longer made must not stay.
        self._blueprint, self._pickled = None, pickled
        new.globals.apply_to_process(self._settings)
        new.globals.apply_to_modules(self._settings, self._own_entries)
        self._blueprint = new
        self._watch.restart(self._entries(new))
        if not self.providers:
            self.providers = {name: checked_provider(source) for name, source in sources.items()}
            self.use(sources)

    def can_build_again(self) -> bool:
        """Whether this process can build more envs. A simulator that allows only one may hang at the next."""
        return not has_single_use_simulator()

    def close(self) -> None:
        with ExitStack() as stack:
            for provider in self.providers.values():
                stack.callback(provider.close)

    def _configure(self) -> bool:
        """Apply the settings of modules that only a build has made importable. Returns whether that changed any."""
        blueprint = self._blueprint
        assert blueprint is not None
        import_what_works(blueprint.globals.late_imports)
        if not blueprint.globals.can_be_applied():
            return False
        self._watch.note_own(self._entries(blueprint))
        has_changed = blueprint.globals.apply_to_modules(self._settings, self._own_entries)
        self._watch.restart(self._entries(blueprint))
        return has_changed

    def _own_entries(self) -> set[Path]:
        """The globals that the env writes itself.

        A scout finds them, the first time that one differs from the trainer's.
        """
        if self._scouted is None:
            self._scouted = scout.own_entries(self._pickled, self.heartbeat)
        return self._scouted

    def _entries(self, blueprint: Blueprint) -> Entries:
        return blueprint.watched.entries(blueprint.sources.values())
