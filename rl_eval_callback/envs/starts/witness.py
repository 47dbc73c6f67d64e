"""Tell whether the envs that are kept between evaluations are stale: a new one would no longer be built like them.

The witness is such a new env. It is compared with the description of the first env, and with the start of the
recording. That shows a change however it got into the env. Where the comparison is costly, it is made only after
something has changed that the env may have read.
"""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import gymnasium as gym

from rl_eval_callback.envs.batch import LocalEnvs
from rl_eval_callback.envs.description import REPLAY, Description, describe, describe_with_values, is_shared
from rl_eval_callback.envs.layers import all_layers, cores, sub_envs
from rl_eval_callback.envs.opening import open_envs
from rl_eval_callback.envs.replay import Recording
from rl_eval_callback.envs.slots import Prepare
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.starts.audit import SHORTEST_REPLAY
from rl_eval_callback.envs.starts.inputs import Inputs, environment
from rl_eval_callback.envs.starts.named_files import NamedFiles, named_by
from rl_eval_callback.errors import Checks
from rl_eval_callback.support.entries import Path, is_under
from rl_eval_callback.support.foreign import Env, has_library_class, is_a

QUICK_S = 0.003
"""A comparison that takes no longer than this is always made, if the user's own code builds the env."""
AFFORDABLE_SHARE = 0.02
"""A comparison that takes no more than this share of an evaluation is always made."""
_SECOND_OPINIONS = 3
"""How many more new envs must confirm a difference, since a build may involve chance."""


class _OnlyOne(Exception):
    """The factory gives the same env each time."""


class Witness:
    """Watches one task's kept envs for staleness, from their build until they are closed."""

    def __init__(self, source: EnvSource, env: Env, inputs: Inputs, build_s: float) -> None:
        """`env` is new, and took `build_s` to build from those `inputs`."""
        self.source, self.inputs, self._build_s = source, inputs, build_s
        self._as_built, held = describe_with_values(env)
        named = named_by(source.factory, source.settings.env_kwargs, *map(type, all_layers(env, rows=1)))
        self._named_files, self._environment = NamedFiles([*held, *named, *inputs.databases]), environment()
        self.env_holds_module = any(is_a(each, "LightningModule") for each in held)
        factory = source.factory.func if isinstance(source.factory, partial) else source.factory
        is_made_by_id = factory in (None, gym.make, gym.make_vec)
        self._is_users = not is_made_by_id or not all(map(has_library_class, all_layers(env)))
        self._noise: set[Path] = set()
        """The attributes in which two new envs differ."""
        self._comparison_s: list[float] = []
        self._evaluation_s = 0.0
        self._allows_another = True
        self.is_suspect = False
        """Whether something has changed that the env may have read."""

    def after_evaluation(self, seconds: float) -> None:
        """Record how long the evaluation took, and count what changed during it as the envs' own doing."""
        self._evaluation_s, self._environment = seconds, environment()
        self._named_files.add(self.inputs.databases)  # Its first reset may have opened more.
        self._named_files.note_own_changes()

    def examine(self, kept: LocalEnvs, prepare: Prepare, checks: Checks) -> str | None:
        """Test the kept envs before an evaluation. If they are stale, give a phrase for what has changed."""
        if (name := self.inputs.changed()) is not None:
            return name
        is_suspect = self.is_suspect or self._named_files.have_changed()
        before, self._environment, self.is_suspect = self._environment, environment(), False
        self._named_files.accept()
        if self._may_build_another(kept) and (is_suspect or before != self._environment or self._is_affordable(kept)):
            started = time.perf_counter()
            try:
                differs = self._compare_with_new(kept, prepare, checks)
            except _OnlyOne:
                self._allows_another, differs = False, is_suspect
            except Exception:  # Beside one env, it may be a simulator that allows no second.
                self._allows_another, differs = False, is_suspect or _are_several(kept)
            self._comparison_s = sorted([*self._comparison_s, time.perf_counter() - started])[:2]
            return "a new env differs" if differs else None
        return "a value that it may have read" if is_suspect else None

    def _may_build_another(self, kept: LocalEnvs) -> bool:
        """Whether it is safe to build one more env.

        A simulator may hang at a second one, but is never quick to build.
        """
        is_safe = _are_several(kept) or self._cost_s(kept) <= QUICK_S
        has_room = self._allows_another and self.source.settings.keep_envs
        return has_room and kept.starter.slots.can_be_built_again and is_safe

    def _is_affordable(self, kept: LocalEnvs) -> bool:
        return self._cost_s(kept) <= max(QUICK_S * self._is_users, AFFORDABLE_SHARE * self._evaluation_s)

    def _cost_s(self, kept: LocalEnvs) -> float:
        """The seconds that a comparison takes.

        The least measurement counts, so that one slow moment does not decide.
        """
        if len(self._comparison_s) > 1:
            return self._comparison_s[0]
        slots = kept.starter.slots
        return self._build_s if slots.source.split else min(self._build_s, slots.build_s)

    def _compare_with_new(self, kept: LocalEnvs, prepare: Prepare, checks: Checks) -> bool:
        """Build new envs, and say whether they differ from the kept ones by more than from each other."""
        audit = kept.starter.audit
        recording = audit.recording if audit.can_replay else None
        expected = replace(self._as_built, replay=recording.expected(SHORTEST_REPLAY) if recording else ())
        with ExitStack() as stack:
            new, found = self._build_new(kept, recording, prepare, checks, stack)
            paths = {path for path in self._beyond_noise(found, expected) if not is_shared(path, new, kept.env)}
        for _ in range(_SECOND_OPINIONS):
            if paths - {REPLAY}:
                with ExitStack() as stack:
                    another = self._build_new(kept, recording, prepare, checks, stack)[1]
                self._noise |= set(map(found.attribute_of, found.differences(another)))
                paths &= self._beyond_noise(found, expected)
        # The kept envs may follow a change by themselves. And closing the new one may have ended a shared world.
        may_be_harmed = not (paths or _are_several(kept) or self._comparison_s)
        if recording is not None and (paths == {REPLAY} or may_be_harmed):
            with suppress(Exception), kept.starter.slots.in_use(prepare, checks):
                on_kept = audit.replay_on_kept(recording, recording.slot, SHORTEST_REPLAY)
                return bool(paths) if on_kept is None else on_kept != found.replay and REPLAY not in self._noise
            return True
        return bool(paths)

    def _beyond_noise(self, found: Description, expected: Description) -> set[Path]:
        return {path for path in found.differences(expected) if not is_under(path, self._noise)}

    def _build_new(
        self, kept: LocalEnvs, recording: Recording | None, prepare: Prepare, checks: Checks, stack: ExitStack
    ) -> tuple[Env, Description]:
        """Build and describe a new env, which stays open until the stack closes."""
        env = self.source.build(self.source.settings.seed)
        if cores(env) & cores(kept.env):
            raise _OnlyOne
        description = describe(env)
        slots = open_envs(env, self.source).starter.slots
        stack.callback(slots.close)
        if recording is None:
            return env, description
        stack.enter_context(slots.in_use(prepare, Checks(refuses=False, heartbeat=checks.heartbeat)))
        slot = recording.slot if slots.source.split else 0
        has_its_seed = recording.built_with == slots.seed or not slots.source.takes("seed")
        copy = slots.make_ready(slot) if has_its_seed else slots.renew(slot, recording.built_with)
        if (sequence := kept.starter.audit.sequence) is not None:
            sequence.walk(copy, recording.slot, recording.earlier_resets)
        return env, replace(description, replay=recording.replay(copy, SHORTEST_REPLAY))


def _are_several(kept: LocalEnvs) -> bool:
    return len(kept.starter.slots.held()) > 1 or len(sub_envs(kept.env)) > 1
