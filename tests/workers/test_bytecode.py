"""What counts as an env's own writing, in the bytecode of whichever Python runs the tests."""

import pytest

from rl_eval_callback.workers.bytecode import written_in

WRITES = {
    "global started; started = True": {("variable", "started")},
    "OPEN.append(self)": {("variable", "OPEN")},
    "CACHE[key] = 1": {("variable", "CACHE")},
    "STATE['steps'] = 1": {("entry", "steps")},
    "STATE['steps'] += 1": {("entry", "steps")},
    "APP.running = True": {("entry", "running")},
    "Sim.count += 1": {("entry", "count")},
    "type(self).count = 1": {("entry", "count")},
    "self.__class__.count += 1": {("entry", "count")},
    "self.bodies.append(1)": {("container", "bodies")},
    "self.stats['steps'] += 1": {("counter", "steps")},
    "self.profile.calls += 1": {("counter", "calls")},
    "self.gravity = key": set(),
    "self.gravity *= 2": set(),
    "self.engine.gravity = self.gravity": set(),
    "self.table['gravity'] = 1": set(),
    "key['gravity'] = 1; key.update(a=1)": set(),
    "self.act = lambda: self.gravity": set(),
}


@pytest.mark.parametrize("line", WRITES)
def test_only_what_outlives_the_instance_is_written(line):
    scope = {}
    exec(f"def method(self, key): {line}", scope)
    assert written_in(scope["method"].__code__) == WRITES[line]
