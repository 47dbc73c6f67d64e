"""Give a resumed fit's policy and normalizer back what they had learned. Nothing here ends the fit: it warns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rl_eval_callback.checkpoints.formats import State, migrated, state_key
from rl_eval_callback.checkpoints.learned.capturing import Entry
from rl_eval_callback.checkpoints.learned.finding import data_of
from rl_eval_callback.checkpoints.learned.restoring import LeftOut, Resumption
from rl_eval_callback.checkpoints.learned.target import PARTS, Part
from rl_eval_callback.checkpoints.rebuilding import (
    entries_of,
    is_another_policy,
    memory_in,
    names,
    other_answers,
    what_is_left,
)
from rl_eval_callback.checks.same_as_scored import NAME
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import survey
from rl_eval_callback.lightning.stored_state import StoredState
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.normalizers import stored_statistics
from rl_eval_callback.policies.agent import Agent


class Resuming:
    """Restores the learned data after each hook up to `on_train_start`, since any may make the module's objects.

    In a fit that resumes nothing, every method does nothing.
    """

    def __init__(self, view: ModuleView, stored: StoredState, warn: Callable[[str], None]) -> None:
        self._view, self._stored, self._warn = view, stored, warn
        self.entries: dict[Part, Mapping[str, Entry]] = {}
        self._resumptions: dict[Part, Resumption] = {}
        self._left_out = LeftOut.nothing()
        self._has_sample = True
        self._unconfirmed: State | None = None
        """The resumed state, until its sample has been answered alike."""

    def begin(self, checkpoint: Mapping[str, Any]) -> None:
        """Read our state.

        This runs before the module's `on_load_checkpoint`, so that what that restores can be told.
        """
        view = self._view
        if not (stored := checkpoint.get("callbacks", {}).get(state_key(view.config.prefix))):
            return
        state, target = migrated(stored), view.target()
        view.resumed_statistics = state["normalizer"] and stored_statistics(state["normalizer"])
        memory = self._stored.memory = frozenset(memory_in(state))
        for part in PARTS:
            self.entries[part] = {**state["unplaced"].get(part, {}), **entries_of(state, part)}
            self._resumptions[part] = Resumption(target, part, self.entries[part], self._stored.first(part), memory)
        self._has_sample = state["sample"] is not None
        is_checked = self._has_sample and NAME not in view.config.settings.skip_checks
        self._unconfirmed = state if is_checked and not is_another_policy(state, target) else None

    def give_back(self) -> None:
        self._view.restore_statistics()
        self._left_out = LeftOut.nothing()
        for part, resumption in self._resumptions.items():
            left_out = resumption.give_back()
            self._left_out.add(left_out)
            self._stored.unplaced[part] = left_out.unplaced

    def after_fit_start(self) -> None:
        """Restore, and ask the sample now, since fetching the first batch may already move the statistics."""
        self.give_back()
        self._ask_the_sample()

    def finish(self) -> None:
        """Restore for the last time, when training starts, and warn of what is missing."""
        self.give_back()
        message = self._ask_the_sample() or what_is_left(self._left_out)
        if not self._has_sample:  # Nothing can tell whether those matter.
            message = message or self._counts_left_out()
        self._resumptions.clear()
        if message:
            kept = " Later checkpoints keep it." if self._left_out.unplaced else ""
            self._warn(f"The resume may not carry on from the policy that was saved. {message}{kept} ({NAME})")

    def _ask_the_sample(self) -> str | None:
        """Return a message if the policy answers the stored sample otherwise. Once it agrees, it is not asked again."""
        if (state := self._unconfirmed) is None:
            return None
        try:
            message = other_answers(state, self._agent, self._left_out)
        except EvalError:  # The policy does not exist yet, or the first evaluation will say what is wrong.
            return None
        self._unconfirmed = state if message else None
        if message and (counts := self._counts_left_out()):
            return f"It answers otherwise, and {counts}"
        return message

    def _counts_left_out(self) -> str | None:
        """Those that the policy or the normalizer reads, and that the module has not restored by itself."""
        paths = []
        for part, resumption in self._resumptions.items():
            if resumption.of_a_buffer:
                now = data_of(self._view.target(), part).digests(only_read=True)
                stored = {path: each["digest"] for path, each in resumption.of_a_buffer.items()}
                paths += [path for path, digest in stored.items() if now.get(path, digest) != digest]
        if not paths:
            return None
        return (
            f"{names(paths)} was not restored, since that may count the entries of a buffer beside it, which is empty "
            "now. If it does not, make it a buffer of the module."
        )

    def _agent(self) -> Agent:
        view, statistics = self._view, self._view.resumed_statistics
        is_named = statistics is not None and view.config.normalizer is not None
        config = replace(view.config, normalizer=statistics) if is_named else view.config
        return survey.agent_of(config, view.module, view.replacements())
