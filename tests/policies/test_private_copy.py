"""A copy is played. It shares the weights, and nothing that the policy does reaches the user's objects."""

import copy
import gc
import queue
import threading
import weakref
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace
from typing import Protocol

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import Echo, Spy, mlp, records
from tests.memory_policies import Chunks, History
from tests.remembering import Digits, alone, alone_on_a_copy, close_to, played

LONG = partial(Digits, 60)


def first_digit(obs):
    return obs[:, :1]


class Does(nn.Module):
    """Answers with the first digit, after `act(self)` on the call that `when` counts."""

    def __init__(self, act, when=None, **attributes):
        super().__init__()
        self.act_on, self.when, self.calls = act, when, 0
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, obs):
        self.calls += 1
        if self.when in (None, self.calls):
            self.act_on(self)
        return first_digit(obs)


def test_the_weights_are_shared_and_the_module_is_not():
    spy, net = Spy(), mlp(2, 1)
    policy = Does(lambda self: spy((id(self), self.net[0].weight.data_ptr())), net=net)
    played(policy)
    assert {address for _, address in spy.seen} == {net[0].weight.data_ptr()}
    assert id(policy) not in {identity for identity, _ in spy.seen}


WRITES = {
    "method": lambda tensor: tensor.add_(1),
    "data": lambda tensor: tensor.data.mul_(3),
    "new data": lambda tensor: setattr(tensor, "data", tensor + 1),
    "item": lambda tensor: tensor.__setitem__(0, 7),
    "view": lambda tensor: tensor.detach().view(-1)[:2].zero_(),
    "part": lambda tensor: tensor.data.chunk(2)[1].fill_(4),
    "numpy": lambda tensor: tensor.detach().numpy().fill(5),
    "init": nn.init.zeros_,
}


@pytest.mark.parametrize("when", [1, 50])
@pytest.mark.parametrize("size", [4, 300_000])
@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter, partial(nn.Parameter, requires_grad=False)])
@pytest.mark.parametrize("write", WRITES)
def test_a_tensor_of_any_size_is_not_written_early_or_late(write, kind, size, when):
    spy = Spy()

    def act(self):
        WRITES[write](self.values)
        spy(bool((self.values == 1).all()))

    policy = Does(act, when, values=kind(torch.ones(size)))
    assert played(policy, LONG) == alone(first_digit, env=LONG)
    assert spy.seen
    assert not any(spy.seen)
    assert (policy.values == 1).all()


@pytest.mark.parametrize("when", [1, 50])
@pytest.mark.parametrize("size", [4, 300_000, 10**6])
def test_an_array_of_any_size_is_not_written_or_locked(size, when):
    spy, table = Spy(), np.zeros(size)
    address = id(table)

    def act(self):
        np.add.at(self.table, 0, 1)
        spy(id(self.table) == address)

    assert played(Does(act, when, table=table), LONG) == alone(first_digit, env=LONG)
    assert (set(spy.seen), table.sum(), table.flags.writeable) == ({False}, 0, True)


@pytest.mark.parametrize(
    "write", [lambda each: torch.add(each, 1, out=each), lambda each: torch._foreach_add_([each], 1)]
)
def test_weights_that_a_function_writes_to_in_a_trial_call_get_a_copy_first(write):
    policy = Does(lambda self: write(self.values), values=nn.Parameter(torch.ones(4)))
    assert played(policy) == alone(first_digit)
    assert policy.values.tolist() == [1] * 4


def test_a_write_that_only_a_function_makes_in_mid_episode_is_reported():
    policy = Does(lambda self: torch.add(self.values, 1, out=self.values), 50, values=nn.Parameter(torch.ones(4)))
    with pytest.raises(EvalError, match="method of the tensor"):
        played(policy, LONG)


def test_an_embedding_with_a_largest_norm_leaves_trainings_weights_alone():
    table = nn.Embedding(10, 1, max_norm=0.01)
    before, twin = table.weight.clone(), copy.deepcopy(table)
    assert played(lambda obs: table(obs[:, 0].long())) == close_to(alone(lambda obs: twin(obs[:, 0].long())))
    assert torch.equal(table.weight, before)


@pytest.mark.parametrize("size", [4, 300_000])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros, lambda size: np.zeros((2, size), order="F")[1]])
def test_views_of_one_array_stay_views_in_the_copy(zeros, size):
    whole = zeros(size)
    head = whole[:1]

    def policy(obs):
        whole[0] = 3
        return first_digit(obs) * float(head[0])

    assert played(policy) == alone(lambda obs: first_digit(obs) * 3)
    assert whole[0] == 0


def test_a_policy_that_adapts_with_its_own_optimizer_leaves_trainings_weights_and_moments_alone():
    class Adapts(nn.Module):
        def __init__(self):
            super().__init__()
            self.critic = nn.Linear(2, 1)
            self.optimizer = torch.optim.Adam(self.critic.parameters())
            self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

        @torch.enable_grad()
        def forward(self, obs):
            self.optimizer.zero_grad()
            self.critic(obs).sum().backward()
            self.optimizer.step()
            return first_digit(obs)

    policy = Adapts()
    policy(torch.ones(1, 2))
    weights, gradient = policy.critic.weight.clone(), policy.critic.weight.grad
    assert played(policy) == alone(first_digit)
    assert torch.equal(policy.critic.weight, weights)
    assert policy.critic.weight.grad is gradient
    assert [each["step"].item() for each in policy.optimizer.state.values()] == [1, 1]


class Lora(nn.Linear):
    """Merges its update into the weight in eval mode, through `.data`."""

    def __init__(self):
        super().__init__(2, 1)
        self.update, self.merged = nn.Parameter(torch.tensor([[1e4, 0.1]])), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.update if mode else self.update
            self.merged = not mode
        return super().train(mode)

    def forward(self, obs):
        return super().forward(obs) + (0 if self.merged else 0.5 * obs @ self.update.T)


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}])
def test_a_lora_layer_merges_in_the_copy_only(settings):
    policy = nn.Sequential(Lora())
    before = policy[0].weight.clone()
    assert played(policy, **settings) == close_to(alone_on_a_copy(policy))
    assert torch.equal(policy[0].weight, before)  # Merging and unmerging would have rounded it.
    assert (policy[0].merged, policy[0].training) == (False, True)


def test_the_users_modules_are_in_eval_mode_while_their_copy_plays():
    policy, modes = nn.Sequential(Lora(), nn.Dropout()), set()
    played(policy, on_step=lambda info: modes.add((policy[1].training, policy[0].merged)))
    assert (modes, policy[1].training) == ({(False, False)}, True)


ITERATORS = {
    "list": lambda: iter([0.5] * 9999),
    "array": lambda: iter(np.full(9999, 0.5)),
    "range": lambda: iter(range(9999)),
    "map": lambda: map(float, range(9999)),
    "zip": lambda: zip(range(9999), [1] * 9999, strict=True),
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_is_not_used_up(kind):
    policy = Does(lambda self: next(self.schedule), schedule=ITERATORS[kind]())
    next(policy.schedule)
    assert played(policy) == alone(first_digit)
    assert len(list(policy.schedule)) == 9998


def test_an_iterator_that_changes_the_answers_is_memory():
    gains = iter(range(1, 9999))
    with pytest.raises(EvalError, match="keeps state between calls"):
        played(lambda obs: first_digit(obs) * next(gains))
    assert next(gains) == 1


def test_a_generator_that_would_be_used_up_is_refused_with_advice_that_works():
    policy = Does(lambda self: next(self.schedule), schedule=(step for step in range(9999)))
    with pytest.raises(EvalError, match=r"cannot be copied.*`iter\(list\(...\)\)`"):
        played(policy)
    policy.schedule = iter(list(policy.schedule))
    assert played(policy) == alone(first_digit)
    assert next(policy.schedule) == 0


@pytest.mark.parametrize("length", [3, 300, 5000])
@pytest.mark.parametrize("container", [list, deque, tuple, lambda items: dict(enumerate(items))])
def test_an_item_in_a_container_of_any_length_is_not_written(container, length):
    def act(self):
        self.rows[1]["visits"] += 1

    policy = Does(act, rows=container([{"visits": 0} for _ in range(length)]))
    assert played(policy) == alone(first_digit)
    assert policy.rows[1] == {"visits": 0}


@pytest.mark.parametrize("length", [10, 5000])
def test_memory_inside_a_table_of_any_length_is_found(length):
    visits = {state: np.zeros(1) for state in range(length)}

    def policy(obs):
        visits[3] += 1
        return first_digit(obs) * float(visits[3][0])

    with pytest.raises(EvalError, match="keeps state between calls"):
        played(policy)
    assert visits[3] == 0


def test_what_is_reached_by_a_computed_name_is_copied_too():
    class Team(nn.Module):
        def __init__(self):
            super().__init__()
            self.member_0 = SimpleNamespace(net=nn.Linear(2, 1), seen=list(range(5000)), visits=np.zeros(10**5))

        def forward(self, obs):
            member = getattr(self, f"member_{len(obs) * 0}")
            member.seen.append(1)
            member.visits[0] += 1
            return member.net(obs)

    team = Team()
    assert played(team) == close_to(alone(team.member_0.net))
    assert (len(team.member_0.seen), team.member_0.visits[0]) == (5000, 0)


def test_what_is_first_reached_by_a_computed_name_in_mid_episode_is_copied_too():
    policy = Does(lambda self: vars(self)["log_" + "a".upper()].append(1), 50, log_A=[0] * 5000)
    assert played(policy, LONG) == alone(first_digit, env=LONG)
    assert len(policy.log_A) == 5000


def test_a_heavy_attribute_that_no_code_names_is_never_looked_into():
    class Untouchable(list):
        def __iter__(self):
            pytest.fail("the buffer was read")

    policy = Does(lambda self: len(self.experience), experience=Untouchable(range(5000)))
    assert played(policy) == alone(first_digit)


def test_a_long_chain_that_the_policy_names_is_copied():
    chain = None
    for _ in range(5000):
        chain = SimpleNamespace(previous=chain, visits=0)
    policy = Does(lambda self: setattr(self.chain.previous, "visits", 1), chain=chain)
    assert played(policy) == alone(first_digit)
    assert chain.previous.visits == 0


def test_a_queue_of_the_policys_own_is_not_added_to():
    policy = Does(lambda self: self.reports.put(1), reports=queue.Queue())
    assert played(policy) == alone(first_digit)
    assert policy.reports.empty()


def test_a_policy_that_asks_a_server_thread_through_queues_is_answered():
    requests, answers = queue.Queue(), queue.Queue()

    def serve():
        for obs in iter(requests.get, None):
            answers.put(first_digit(obs))

    def policy(obs):
        requests.put(obs)
        return answers.get()

    (server := threading.Thread(target=serve)).start()
    try:
        assert played(policy) == alone(first_digit)
    finally:
        requests.put(None)
        server.join()


def test_a_copy_does_not_close_the_handle_that_it_shares(tmp_path):
    class Logs:
        def __init__(self):
            self.file, self.lines = (tmp_path / "log").open("w"), 0

        def __call__(self, obs):
            self.lines += 1
            self.file.flush()
            return first_digit(obs)

        def __del__(self):
            self.file.close()

    policy = Logs()
    assert played(policy) == alone(first_digit)
    gc.collect()
    assert (policy.file.closed, policy.lines) == (False, 0)


def test_a_weak_proxy_and_a_bound_method_lead_to_the_copy():
    owner = Does(lambda self: None, notes=[])
    proxy, add = weakref.proxy(owner), owner.notes.append
    assert played(lambda obs: add(1) or proxy(obs)) == alone(first_digit)
    assert (owner.calls, len(owner.notes)) == (0, 0)


def test_the_attributes_of_a_scripted_module_are_not_written():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, obs):
            self.calls += 1
            return obs[:, :1]

    policy = torch.jit.script(Counts())
    assert played(policy) == alone(first_digit)
    assert policy.calls == 0


def test_the_named_normalizers_statistics_are_never_changed_to_probe_them():
    class Norm:
        def __init__(self):
            self.mean = torch.ones(2)

        def normalize(self, obs):
            return obs - self.mean

    norm, spy = Norm(), Spy()
    spy.users = norm
    policy = Does(
        lambda self: spy((self.norm.mean.isnan().any().item(), spy.users.mean.isnan().any().item())), norm=norm
    )
    assert played(policy, normalizer=norm) == alone(lambda obs: first_digit(obs) - 1)
    assert set(spy.seen) == {(False, False), (True, False)}


def test_a_scripted_expert_sees_the_simulator_that_it_has_in_common_with_the_env():
    world = SimpleNamespace(target=0.0)

    class Moves(Echo):
        def step(self, action):
            observation, _, *rest = super().step(action)
            reward, world.target = float(action[0] == world.target), world.target + 1
            return observation, reward, *rest

    env = Moves(length=4)
    env.world = world
    assert evaluate(lambda obs: obs * world.target, env, num_episodes=1).returns.tolist() == [4]


def test_an_on_step_that_steers_the_policy_is_refused():
    latest = {"gain": 1}

    def policy(obs):
        return first_digit(obs) * latest["gain"]

    with pytest.raises(EvalError, match="`on_step` changes what the policy answers"):
        played(policy, on_step=lambda info: latest.update(gain=2))


def test_a_function_of_an_episode_plays_a_copy_too():
    critic = Does(lambda self: None)
    result = evaluate(
        first_digit, Echo, episode_metrics={"value": lambda episode: critic(episode["observation"]).sum()}
    )
    assert (result.metrics["metrics/value"], critic.calls) == (1, 0)


def test_trial_calls_hold_on_to_no_layers_input():
    layers, spy, alive = nn.Sequential(*(nn.Softsign() for _ in range(8))), Spy(), Spy()

    def denoise(obs):
        values = obs.repeat(1, 512)
        for _ in range(50):
            spy(weakref.ref(values))
            values = layers(values)
        alive(sum(each() is not None for each in spy.seen))
        return first_digit(values)

    played(denoise)
    assert max(alive.seen) <= 2


def test_a_kept_evaluator_sees_what_training_has_changed_since():
    policy = Does(lambda self: None, table=defaultdict(lambda: 1))

    def scaled(obs):
        return policy(obs) * policy.table["gain"]

    with Evaluator(Echo, num_episodes=1) as evaluator:
        first = records(evaluator.evaluate(scaled))
        assert not policy.table
        policy.table["gain"] = 3
        assert (first, records(evaluator.evaluate(scaled))) == ([(1, 1)], [(3, 1)])


def test_a_large_array_that_is_only_read_is_not_copied(recwarn):
    spy, table = Spy(), np.ones((10**6, 2), np.float32)

    def policy(obs):
        spy(np.shares_memory(table, spy.users))
        return first_digit(obs) * torch.as_tensor(table[0, :1])

    spy.users = table
    assert played(policy) == alone(first_digit)
    assert (all(spy.seen), table.flags.writeable, len(recwarn)) == (True, True, 0)


@pytest.mark.parametrize("when", [1, 50])
def test_a_large_array_that_is_written_in_a_way_that_the_code_does_not_show_is_copied_after_all(when):
    table = np.ones((10**6, 2))
    policy = Does(lambda self: np.negative(self.table, self.table), when, table=table)
    assert played(policy, LONG) == alone(first_digit, env=LONG)
    assert table.min() == 1


@pytest.mark.parametrize("make", [lambda: nn.Sequential(Lora()), History, Chunks])
def test_a_copy_is_freed_without_waiting_for_the_garbage_collector(make):
    policy, spy = make(), Spy()
    layer = next(each for each in policy.modules() if isinstance(each, nn.Linear))
    layer.register_forward_pre_hook(lambda called, _: spy(weakref.ref(called.weight)))
    act = (lambda obs: policy.select_action({"observation.state": obs})) if make is Chunks else policy
    gc.disable()
    try:
        played(act)
        assert {each() is None for each in spy.seen} == {True}
    finally:
        gc.enable()


def test_a_list_that_a_function_closes_over_keeps_what_was_played_before_an_error():
    class Breaks(Echo):
        def step(self, action):
            raise ValueError("broken")

    seen = []
    with pytest.raises(EvalError, match="broken"):
        evaluate(lambda obs: seen.append(len(obs)) or obs, Breaks, num_episodes=2)
    assert seen == [2]


def test_an_object_that_replays_a_cuda_graph_keeps_the_tensors_that_the_graph_reads(monkeypatch):
    class Graph(gym.Env):
        """Stands in for one: it knows only the memory that it was captured on."""

        def __init__(self, given, made):
            self.replay = lambda: made.copy_(given * 2)

    class Graphed:
        def __init__(self):
            self.given, self.made = torch.zeros(1, 1), torch.zeros(1, 1)
            self.graph = Graph(self.given, self.made)

        def __call__(self, obs):
            self.given.copy_(obs)
            self.graph.replay()
            return self.made.clone()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    assert evaluate(Graphed(), Echo, num_episodes=1).returns.tolist() == [2]


def test_a_metric_that_forward_updates_keeps_trainings_values():
    policy = Does(lambda self: self.mean.update(100.0), mean=torchmetrics.MeanMetric())
    policy.mean.update(3.0)
    assert played(policy) == alone(first_digit)
    assert policy.mean.compute() == 3


def test_the_cache_of_a_transform_is_left_as_it_is():
    squash = torch.distributions.TanhTransform(cache_size=1)
    assert played(lambda obs: squash(first_digit(obs))) == close_to(alone(lambda obs: first_digit(obs).tanh()))
    assert squash._cached_x_y == (None, None)


def test_a_policy_that_implements_a_protocol_is_played():
    class Acts(Protocol):
        def act(self, obs): ...

    class Implements(Acts):
        def act(self, obs):
            return first_digit(obs)

    assert played(Implements().act) == played(first_digit)
