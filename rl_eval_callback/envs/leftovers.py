"""Leftovers are what an episode leaves in an env's attributes, and a reset does not clear: a flag, a level, a count.

Any later episode may read one, so no replay can show that it is harmless. An env that holds one is therefore replaced
by a new env. To spare most of those builds, an attribute that an episode has assigned gets its old object back before
each reset. What it has changed inside an object is never put back, since that object may be the user's, or a log.
"""

from rl_eval_callback.envs.plain_state import PlainState
from rl_eval_callback.envs.reached_names import names_reached
from rl_eval_callback.support.entries import Path, differing
from rl_eval_callback.support.foreign import Env


class Leftovers:
    """What is known of the attributes of one task's single envs. Each `new` state is one before an env's first step."""

    def __init__(self) -> None:
        self._varying: set[Path] = set()
        """The paths that differ without any step, as a start does. They are not compared."""
        self._shared: set[Path] = set()
        """The paths of the user's own objects, such as a log. Their contents are not compared."""
        self._last: PlainState | None = None
        self._met: set[Path] = set()
        self._untried: set[Path] = set()
        """Each of these is a layer's depth and the name of its attribute."""
        self._to_put_back: set[Path] = set()

    def note_new(self, env: Env) -> PlainState | None:
        """Read an env that has been reset, and never stepped. Gives None if it has nothing to compare."""
        if not (new := PlainState(env, self._varying)).has_layers:
            return None
        if (last := self._last) is not None:
            self._varying |= differing(new.readings, last.readings) & new.readings.keys() & last.readings.keys()
            self._shared |= new.shared_with(last)
        self._last = new
        return new

    def found_since(self, new: PlainState) -> set[Path]:
        """The paths that may hold leftovers, in an env that has just been reset."""
        return new.changes(self._varying, self._shared)

    def learn(self, found: set[Path], new: PlainState, replacement: PlainState) -> set[Path]:
        """Tell the leftovers among `found` from the rest, by a new env that was reset with the same seed.

        Gives those that will go on costing builds.
        """
        shared = new.shared_with(replacement)
        self._varying |= differing(new.readings, replacement.readings) | (found & self._shared - shared)
        self._shared |= shared
        attributes = {path for path in found - self._varying - self._met if len(path) == 2}
        # A reset may need one to clean up after the last episode, as in `if self.broken: self.repair()`.
        needed = names_reached(new.env, "reset") if attributes else set()
        to_try = {path for path in attributes if path[1] not in needed}
        self._untried |= to_try
        self._met |= found
        return found - self._varying - to_try

    def put_back(self, new: PlainState) -> None:
        new.put_back(self._to_put_back - self._varying)

    def put_back_on_trial(self, new: PlainState) -> set[Path]:
        """Put back those of an env's leftovers for which that has never been tried. Gives their paths, for `accept`."""
        paths = self._untried & self.found_since(new) if self._untried else set()
        self._untried -= paths | self._varying
        new.put_back(paths)
        return paths

    def accept(self, paths: set[Path]) -> None:
        self._to_put_back |= paths
