"""Globals and class attributes. Most are copied; what cannot be is put back. Either can be memory."""

import pytest
import torch

from rl_eval_callback import EvalError
from tests.fakes import Spy
from tests.remembering import alone, close_to, played

FORMS = {
    "method": "class Policy(nn.Module):\n    def forward(self, obs): return act(obs)",
    "call": "class Policy:\n    def __call__(self, obs): return act(obs)",
    "behind super": (
        "class Base(nn.Module):\n    def forward(self, obs): return act(obs)\n"
        "class Policy(Base):\n    def forward(self, obs): return super().forward(obs)"
    ),
    "decorated": "class Policy(nn.Module):\n    @torch.no_grad()\n    def forward(self, obs): return act(obs)",
}
RESET = "\n    def reset(self): blank()"


def script(written, source, form, ending=""):
    return written("users_script", f"import torch\nfrom torch import nn\n{source}\n{FORMS[form]}{ending}\n")


COUNTS = """
steps_done, LOG, VISITS = 7, [0], torch.zeros(1)
def act(obs):
    global steps_done
    steps_done += 1
    VISITS[0] += 1
    return obs[:, :1]
"""


@pytest.mark.parametrize("form", FORMS)
def test_a_global_counter_is_as_before(written, form):
    module = script(written, COUNTS, form)
    assert played(module.Policy()) == played(module.act) == alone(lambda obs: obs[:, :1])
    assert (module.steps_done, module.VISITS.item()) == (7, 0)


@pytest.mark.parametrize("method", ["forward", "__call__"])
def test_a_global_list_and_a_class_attribute_that_a_method_changes_are_as_before(written, method):
    module = written(
        "users_script",
        f"""
        from torch import nn
        LOG = [0]
        class Policy(nn.Module):
            calls, recent = 3, []
            def {method}(self, obs):
                LOG.append(1)
                Policy.calls += 1
                self.recent.append(obs)
                return obs[:, :1]
        """,
    )
    policy = module.Policy()
    assert played(lambda obs: policy(obs)) == alone(lambda obs: obs[:, :1])
    assert (module.LOG, module.Policy.calls, module.Policy.recent) == ([0], 3, [])


MEMORIES = {
    "assigned": "total = 100\ndef blank():\n    global total\n    total = 0\n"
    "def act(obs):\n    global total\n    total = total + obs[:, :1]\n    return total",
    "in place": "total = [100]\ndef blank(): total.clear()\n"
    "def act(obs):\n    total.append(obs[:, :1])\n    return sum(total)",
    "on an object": "class Box: pass\nbox = Box()\nbox.total = total = 100\ndef blank(): box.total = 0\n"
    "def act(obs):\n    box.total = box.total + obs[:, :1]\n    return box.total",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", MEMORIES)
def test_memory_in_a_global_is_blanked_or_refused(written, memory, form):
    module = script(written, MEMORIES[memory], form)
    with pytest.raises(EvalError, match=r"keeps state between calls in `(box\.)?total`"):
        played(module.Policy())
    module = script(written, MEMORIES[memory], form, RESET)
    ours = played(module.Policy())
    assert getattr(module, "box", module).total in (100, [100])
    assert ours == alone(module.act, module.blank)


@pytest.mark.parametrize("form", FORMS)
def test_what_others_add_to_a_global_that_the_policy_only_reads_stays(written, form):
    module = script(written, "REPLAY = []\ndef act(obs): return obs[:, :1] + 0 * len(REPLAY)", form)
    played(module.Policy(), on_step=lambda info: module.REPLAY.append(1))
    assert len(module.REPLAY) == 5 + 6 + 7 + 8 + 5


def test_a_scripts_global_network_is_copied_also_where_an_attribute_has_its_name(written):
    module = written(
        "users_script",
        """
        from torch import nn
        class Policy:
            def __init__(self, net): self.net = net
            def __call__(self, obs): return self.net(obs) * GAINS[0]
        GAINS, net = [2], nn.Linear(2, 1)
        """,
    )
    spy = Spy()
    module.net.register_forward_pre_hook(lambda called, _: spy(id(called)))
    ours = played(module.Policy(module.net))
    assert id(module.net) not in spy.seen
    assert ours == close_to(alone(module.Policy(module.net)))


NORMALIZES = """
class Norm:
    def __init__(self): self.mean = torch.ones(2)
    def normalize(self, obs): return obs - self.mean
NORM = Norm()
def act(obs): return NORM.normalize(obs)[:, :1]
"""


@pytest.mark.parametrize("form", FORMS)
def test_a_global_normalizer_that_the_policy_calls_is_applied_once(written, form):
    module = script(written, NORMALIZES, form)
    assert played(module.Policy(), normalizer=module.NORM) == alone(lambda obs: obs[:, :1] - 1)
    assert torch.equal(module.NORM.mean, torch.ones(2))


def test_a_counter_in_another_module_of_the_users_is_as_before(written):
    state = written("users_state", "steps = 7")
    module = written(
        "users_script", "import users_state\ndef act(obs):\n    users_state.steps += 1\n    return obs[:, :1]"
    )
    assert played(module.act) == alone(lambda obs: obs[:, :1])
    assert state.steps == 7
