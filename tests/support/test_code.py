"""What is read from a function's bytecode is the same in every version of Python."""

import numpy as np
import pytest

from rl_eval_callback import evaluate
from rl_eval_callback.support.walking import code


def compiled(body):
    namespace = {}
    exec("def act(self, x, options):\n    " + body.replace("\n", "\n    "), namespace)
    return namespace["act"].__code__


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return self.actor(x) * SCALE", {"actor", "SCALE"}),
        ("return [self.heads[each] for each in x]", {"heads"}),
        ("return getattr(self, 'actor')", {"getattr", "actor"}),
        ("return [getattr(self, each) for each in ('actor', 'head')]", {"getattr", "actor", "head"}),
        ("for name, _ in (('actor', 1), ('head', 2)):\n    pass", {"actor", "head"}),
        ("return x in {'actor', 'head'}", {"actor", "head"}),
        ("return super().forward(x)", {"super", "forward"}),
        ("return len(self.buffer)", {"len"}),
        ("if len(self.buffer):\n    return self.actor", {"len", "actor"}),
        ("return [len(self.buffer) for _ in x]", {"len"}),
        ("return len(self.buffer[0])", {"len", "buffer"}),
        ("return self.buffer[len(self.buffer) - 1]", {"len", "buffer"}),
    ],
)
def test_a_name_is_mentioned_unless_only_its_length_is_taken(body, expected):
    assert code.mentioned_in(compiled(body)) == expected


@pytest.mark.parametrize(
    ("body", "globals_", "assigned"),
    [
        ("return self.actor(x) * SCALE", {"SCALE"}, set()),
        ("global CALLS\nCALLS += 1", {"CALLS"}, {"CALLS"}),
        ("self.last = x\ndel self.first", set(), {"last", "first"}),
        ("def count():\n    nonlocal x\n    x = STEP", {"STEP"}, {"x"}),
    ],
)
def test_globals_and_assignments_are_told_from_other_names(body, globals_, assigned):
    assert (code.globals_in(compiled(body)), code.assigned_in(compiled(body))) == (globals_, assigned)


def test_imports_inside_a_function_are_found():
    assert code.imported_in(compiled("import a.b\nfrom . import c\nfrom .d import e")) == {"a.b", "", "d"}


@pytest.mark.parametrize(
    ("body", "writes"),
    [
        ("TABLE[0] = x", True),
        ("TABLE[1:2] = x", True),
        ("TABLE[x:] = x", True),
        ("del TABLE[:1]", True),
        ("TABLE.append(x)", True),
        ("TABLE.mul_(x)", True),
        ("np.multiply(x, x, out=TABLE)", True),
        ("np.multiply(x, x, out=TABLE, **options)", True),
        ("np.multiply(*x, out=TABLE, where=x)", True),
        ("return np.multiply(TABLE[0], TABLE[1:], where=x)", False),
    ],
)
def test_each_way_to_write_into_a_container_is_seen(body, writes):
    assert code.may_change_in_place(compiled(body)) is writes


@pytest.mark.parametrize(("body", "found"), [("x += 1", True), ("x @= x", True), ("return x[0] + 1 <= x", False)])
def test_in_place_operators_are_told_from_others(body, found):
    assert code.has_in_place_operator(compiled(body)) is found


LAST = np.zeros(())


class WritesThroughOut:
    def __call__(self, observations, **options):
        np.multiply(1, 1, out=LAST, **options)
        return observations[:, :2]


def test_a_write_through_out_to_a_global_that_cannot_be_copied_is_undone():
    evaluate(WritesThroughOut(), "CartPole-v1", num_episodes=2)
    assert LAST == 0
