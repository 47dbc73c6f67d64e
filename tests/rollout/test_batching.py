"""A costly policy is called on fewer rows or more threads only where no bit changes."""

from collections import Counter
from functools import partial

import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_eval_callback import Evaluator, evaluate
from rl_eval_callback.rollout import speed
from rl_eval_callback.rollout.loop import TimeLimits
from rl_eval_callback.rollout.speed.timings import Split, Timings
from tests.clocks import Clock, use_clock
from tests.fakes import Opaque, Spy, mlp, sync
from tests.policies.test_windows import Drift


class Long(Drift):
    """One episode in four goes on for 60 steps."""

    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        self.left = 60 if (seed or 0) % 4 == 0 else self.left
        return start


def play(monkeypatch, plans, policy, env=Long, **settings):
    monkeypatch.setattr(speed, "WORTH_BATCHING_S", 0 if plans else float("inf"))
    with Evaluator(env, **settings) as evaluator:
        first, second = evaluator.evaluate(policy), evaluator.evaluate(policy)
    assert first.episodes == second.episodes
    return first.episodes


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 4 * 32), nn.Linear(32, 2)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, obs):
        return self.head(self.layer(self.embed(obs).unflatten(1, (4, 32))).mean(1))


@pytest.mark.parametrize("make", [partial(mlp, 2, 2, 512), Attends])
@pytest.mark.parametrize("num_envs", [32, 30, 7])
def test_the_bits_are_those_of_the_whole_batch_on_one_thread(monkeypatch, make, num_envs):
    policy = make()
    assert play(monkeypatch, True, policy, num_envs=num_envs) == play(monkeypatch, False, policy, num_envs=num_envs)


def usual(calls):
    """Of the last calls. Now and then one tries the other thread count again."""
    ((call, count),) = Counter(calls[-20:]).most_common(1)
    assert count > 15
    return call


@pytest.fixture
def costly(monkeypatch):
    """Each row of a call costs a second, less on more threads."""
    clock, spy, threads = Clock(tick=0), Spy(), torch.get_num_threads()
    clock.__class__ = type("Outside", (Clock, Spy), {})
    use_clock(monkeypatch, clock, "rollout.speed", "rollout.speed.batching", "rollout.speed.threads")

    def charge(obs):
        clock.now += len(obs) / torch.get_num_threads()
        spy((len(obs), torch.get_num_threads()))
        return obs

    torch.set_num_threads(2)
    yield charge, spy.seen
    torch.set_num_threads(threads)


def test_idle_rows_are_dropped_and_threads_are_used(monkeypatch, costly):
    charge, calls = costly
    play(monkeypatch, True, lambda obs: charge(obs) * -0.1)
    assert usual(calls) == (8, 2)
    assert torch.get_num_threads() == 2


class Staggered(Drift):
    """Every number of rows is in play for some steps."""

    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        self.left = 3 + 2 * ((seed or 0) * 7 % 32)
        return start


@pytest.mark.parametrize("make", [partial(mlp, 2, 2, 512), Attends])
@pytest.mark.parametrize("num_envs", [32, 30, 7])
def test_no_bit_changes_as_ever_more_sizes_come_into_use(monkeypatch, costly, make, num_envs):
    (charge, calls), net = costly, make()

    def policy(obs):
        return net(charge(obs))

    expected = play(monkeypatch, False, policy, Staggered, num_envs=num_envs)
    monkeypatch.setattr(speed, "WORTH_BATCHING_S", 0)
    with Evaluator(Staggered, num_envs=num_envs) as evaluator:
        assert all(evaluator.evaluate(policy).episodes == expected for _ in range(5))
    assert len({rows for rows, _ in calls}) > 4


def test_threads_are_given_up_on_a_busy_machine_but_not_for_one_stall_and_are_tried_again():
    timings, threaded = Timings(None, 8, 8.0, threads=2, drops_rows=False), Split(8, 2)
    timings.add(threaded, keeps_bits=True)

    def play_steps(seconds_on_threads, choices):
        for _ in range(choices):
            split = timings.quickest(8)
            timings.record(split, [seconds_on_threads if split == threaded else 8.0] * 4, live=8)
        return timings.quickest(8).threads

    assert [play_steps(*each) for each in [(4.0, 3), (400.0, 1), (4.0, 3), (40.0, 3), (4.0, 200)]] == [2, 2, 2, 1, 2]


def test_a_policy_whose_last_bit_follows_the_size_or_the_threads_keeps_the_whole_batch(monkeypatch, costly):
    charge, calls = costly

    def touchy(obs):
        return charge(obs) * (-0.1 - 1e-8 * (len(obs) != 32) - 1e-8 * (torch.get_num_threads() > 1))

    assert play(monkeypatch, True, touchy) == play(monkeypatch, False, touchy)
    calls.clear()
    play(monkeypatch, True, touchy)
    assert usual(calls) == (32, 1)


def test_a_policy_whose_rows_share_their_noise_and_a_batched_env_keep_their_rows_but_get_the_threads(
    monkeypatch, costly
):
    charge, calls = costly

    def samples(obs):
        return charge(obs) * -0.1 + torch.randn(2)

    expected = play(monkeypatch, False, samples, deterministic=False)
    assert play(monkeypatch, True, samples, deterministic=False) == expected
    assert usual(calls) == (16, 2)
    evaluate(lambda obs: charge(obs) * -0.1, lambda: Opaque(sync(Long, 32)))
    assert usual(calls) == (32, 2)


class Context(nn.Module):
    """Its input grows with each step, up to `longest`."""

    def __init__(self, charge, longest):
        super().__init__()
        self.layer, self.charge, self.longest = nn.Linear(2, 2), charge, longest

    def reset(self):
        self.past = []

    def forward(self, obs):
        self.past.append(self.charge(obs))
        return 0.1 * self.layer(torch.stack(self.past[-self.longest :], 1)).mean(1)


@pytest.mark.parametrize(("longest", "threads"), [(5, 2), (50, 1)])
def test_a_policy_with_memory_gets_threads_while_its_shapes_are_those_that_were_compared(
    monkeypatch, costly, longest, threads
):
    charge, calls = costly
    play(monkeypatch, True, Context(charge, longest))
    assert usual(calls) == (32, threads)


def test_a_sampling_policy_drops_its_idle_rows_too_and_no_bit_changes(monkeypatch, costly):
    (charge, calls), net = costly, mlp(2, 2, 512)

    def policy(obs):
        return torch.distributions.Normal(net(charge(obs) + torch.randn_like(obs)), 0.1)

    episodes = play(monkeypatch, True, policy, deterministic=False)
    assert usual(calls)[0] == 8
    assert episodes == play(monkeypatch, False, policy, deterministic=False)


def test_threads_are_tried_on_the_whole_batch_although_a_smaller_size_gained_nothing_from_them():
    timings = Timings(None, 32, 2.0, threads=2, drops_rows=True)
    timings.add(Split(16, 2), keeps_bits=True)
    timings.record(Split(16, 2), [2.0] * 4, live=32)
    for _ in range(100):
        timings.record(timings.whole, [2.0] * 4, live=32)
    assert timings.worth_a_trial(32, has_reference=True) == Split(32, 2)


class OneSlowRow(Drift):
    """Every eighth episode lasts 60 steps, and the others 6."""

    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        self.left = 6 if (seed or 0) % 8 else 60
        return start


@pytest.mark.parametrize("make", [partial(mlp, 2, 2, 512), Attends])
@pytest.mark.parametrize("settings", [{}, {"deterministic": False}])
def test_an_episode_takes_any_free_row_and_no_bit_changes(monkeypatch, costly, make, settings):
    (charge, _), net = costly, make()

    def policy(obs):
        return torch.distributions.Normal(net(charge(obs)), 0.1)

    episodes = partial(play, monkeypatch, policy=policy, env=OneSlowRow, num_envs=16, num_episodes=64, **settings)
    assert episodes(True) == episodes(False)


@pytest.mark.parametrize(("by_row", "steps"), [(0, range(60, 120)), (1e-8, [4 * 60])])
def test_an_episode_waits_for_its_own_row_only_if_that_changes_a_bit(monkeypatch, costly, by_row, steps):
    (charge, _), ticks = costly, []

    def policy(obs):
        return charge(obs) * (-0.1 - by_row * torch.arange(len(obs))[:, None])

    monkeypatch.setattr(speed, "WORTH_BATCHING_S", 0)
    monkeypatch.setattr(TimeLimits, "tick", lambda *given, tick=TimeLimits.tick: ticks.append(tick(*given)))
    with Evaluator(OneSlowRow, num_envs=16, num_episodes=64) as evaluator:
        first = evaluator.evaluate(policy)
        ticks.clear()
        assert evaluator.evaluate(policy).episodes == first.episodes
    assert len(ticks) in steps


def test_the_rows_of_a_vector_env_keep_their_own_episodes(monkeypatch, costly):
    charge, _ = costly

    def paying(row):
        return RecordEpisodeStatistics(TransformReward(OneSlowRow(), lambda _: float(row)))

    def make():
        return SyncVectorEnv([partial(paying, row) for row in range(16)])

    episodes = play(monkeypatch, True, lambda obs: charge(obs) * -0.1, make, num_episodes=64)
    assert [each.reward / each.length for each in episodes] == [*range(16)] * 4


def test_a_small_call_that_costs_more_than_its_share_does_not_count_against_threads():
    timings = Timings(None, 32, 6.0, threads=2, drops_rows=True)
    for split, seconds in ((Split(32, 2), 4.0), (Split(4, 2), 2.0)):
        timings.add(split, keeps_bits=True)
        for _ in range(20):
            timings.record(split, [seconds] * 4, live=split.rows)
    assert timings.quickest(32) == Split(32, 2)


def test_threads_that_were_first_timed_on_a_busy_machine_get_another_chance():
    timings = Timings(None, 8, 8.0, threads=2, drops_rows=False)
    timings.add(Split(8, 2), keeps_bits=True)
    timings.record(Split(8, 2), [12.0] * 4, live=8)
    assert timings.quickest(8).threads == 1
    timings.give_threads_another_chance()
    assert timings.quickest(8).threads == 2


def test_a_hook_for_all_modules_hears_each_layer_of_a_chain_at_each_step():
    spy = Spy()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: spy(type(module))):
        evaluate(mlp(2, 2, 8), Long, num_episodes=4)
    assert spy.seen.count(nn.Linear) > spy.seen.count(nn.Sequential) >= 60


@pytest.mark.parametrize("function", [torch.sigmoid, nn.SiLU(), nn.Softplus(), nn.ELU(), lambda x: x.abs() ** 1.5])
@pytest.mark.parametrize(("num_envs", "width"), [(7, 5), (12, 3), (32, 2), (8, 64)])
def test_no_bit_changes_under_a_function_that_rounds_the_tail_of_a_tensor_otherwise(
    monkeypatch, costly, function, num_envs, width
):
    charge, calls = costly
    spread = torch.linspace(-1, 1, width)

    def policy(obs):
        values = function(charge(obs).sin().sum(1, keepdim=True) * spread + 0.3)
        return torch.stack([values[:, 0] - values[:, -1], values[:, 1]], 1)

    expected = play(monkeypatch, False, policy, Staggered, num_envs=num_envs)
    monkeypatch.setattr(speed, "WORTH_BATCHING_S", 0)
    with Evaluator(Staggered, num_envs=num_envs) as evaluator:
        assert all(evaluator.evaluate(policy).episodes == expected for _ in range(3))
    assert width != 64 or calls[-2][0] < num_envs  # Such rows have no tail, so idle ones are still dropped.


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layer", [partial(nn.functional.normalize, dim=-1), nn.Dropout2d().eval()])
def test_a_function_that_has_no_tail_costs_no_split_and_gives_no_warning(monkeypatch, costly, layer):
    charge, calls = costly
    play(monkeypatch, True, lambda obs: -0.1 * layer(charge(obs)[:, None, None]).flatten(1))
    assert usual(calls) == (8, 2)


class UsedMemory(TorchDispatchMode):
    """Each new tensor holds almost what the last one held, as when memory is reused."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.empty_like.default, torch.ops.aten.new_empty.default):
            self.count += 1
            result.fill_(1 + self.count * 1e-6)
        return result


@pytest.mark.parametrize("allocate", [torch.empty_like, lambda obs: obs.new_empty(obs.shape)])
def test_what_a_new_tensor_happens_to_hold_costs_no_split(monkeypatch, costly, allocate):
    charge, calls = costly
    with UsedMemory():
        play(monkeypatch, True, lambda obs: -0.1 * allocate(obs).copy_(charge(obs)))
    assert usual(calls) == (8, 2)
