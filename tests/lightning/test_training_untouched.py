"""Whatever training and its threads do meanwhile, an evaluation changes nothing of theirs."""

import copy
import gc
import queue
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import WeightAveraging

from rl_eval_callback.checkpoints.data.measuring import measure
from rl_eval_callback.support.walking.structure import Structure
from tests.fakes import Echo, Spy
from tests.training import Climber, callback, diagonal, fit, trainer_with, weight_in


class Meddler(Echo):
    """Lets another thread take some turns. As an env it is shared, so the policy's copy reaches it too."""

    def __init__(self, work=None, seed=0):
        super().__init__()
        self.work, self.random = work, random.Random(seed)

    def __call__(self):
        for _ in range(self.random.choice([0, 0, 1, 3])):
            thread = threading.Thread(target=self.work, args=[self.random.random()])
            thread.start()
            thread.join()


class Collects(Climber):
    """`reads` and `writes` say what the policy does with the things that the thread works on."""

    def __init__(self, seed, reads, writes):
        super().__init__()
        self.replay, self.recent, self.rollouts = [], deque(maxlen=10**6), queue.Queue()
        self.table, self.frames, self.visits = {}, 0, np.zeros(300_000)
        self.register_buffer("total", torch.zeros(()))
        self.reads, self.writes, self.meddler, self.made = reads, writes, Meddler(self.collect, seed), Spy()

    def collect(self, value):
        self.made(value)
        self.replay.append(value)
        self.recent.append(value)
        self.rollouts.put(value)
        self.table[value] = self.frames
        self.frames += 1
        self.visits[-1] += 1
        self.total += 1
        setattr(self, f"episode_{self.frames % 5}", value)

    def forward(self, obs):
        self.meddler()
        return self.actor(obs)

    def busily(self, obs):
        if self.reads:
            obs = obs + 0 * (sum(self.replay) + len(self.table) + self.frames + self.visits[-1] + self.total)
        if self.writes:
            self.replay.append(-1)
            self.recent.clear()
            self.rollouts.put(-1)
            self.table[-1], self.frames, self.visits[-1] = 0, -1, -1
            self.total.zero_()
        return self(obs)


@settings(max_examples=20)
@given(
    st.integers(0, 10**6),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "busily", lambda module: lambda obs: module.busily(obs)]),
)
def test_a_thread_that_works_on_the_module_at_random_moments_loses_nothing(seed, reads, writes, policy):
    module = Collects(seed, reads, writes)
    meddler = module.meddler

    class Interrupted(Echo):
        def step(self, action):
            meddler()
            return super().step(action)

    trainer = fit(module, callback(Interrupted, env_kwargs={"length": 4}, policy=policy, every_n_steps=1), max_steps=2)
    made = module.made.seen
    assert len(made) > 10
    assert module.replay == list(module.recent) == list(module.rollouts.queue) == list(module.table) == made
    assert module.frames == module.visits[-1] == module.total == len(made)
    assert trainer.logger.column("eval/avg_reward")[:3] == [0, 4, 8]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_a_thread_that_never_pauses_loses_nothing(options):
    class Counts(Climber):
        def forward(self, obs):
            return self.actor(obs) + 0 * sum(len(each) for each in (self.replay, self.table) if each)

    module, stop, made = Counts(), threading.Event(), Spy()
    module.replay, module.table = deque([[0]] * 200, 200), {}

    def collect():
        while not stop.wait(1e-5):
            made(1)
            module.replay.append([len(made.seen)])
            module.table[len(made.seen)] = [1]

    (thread := threading.Thread(target=collect)).start()
    try:
        trainer = fit(module, callback(every_n_steps=1, **options), max_steps=5)
    finally:
        stop.set()
        thread.join()
    assert list(module.table) == list(range(1, len(made.seen) + 1))
    assert module.replay[-1] == [len(made.seen)]
    # What the policy reads may have moved again by the end, which is then scored too.
    assert trainer.logger.scores() in (diagonal(*range(6)), diagonal(*range(6), 5))


@pytest.mark.parametrize("kind", [dict, defaultdict, OrderedDict, Counter])
def test_a_long_table_may_grow_whenever_garbage_is_collected(kind):
    """A finalizer lets another thread in, even in the middle of a builtin such as `list`."""

    class Counts(Climber):
        def forward(self, obs):
            return self.actor(obs) + 0 * len(self.table)

    module, made = Counts(), list(range(3000))
    module.table = table = kind()
    table.update(dict.fromkeys(made, 1))

    def collect(*_):
        table[len(made)] = 1
        made.append(len(made))

    threshold = gc.get_threshold()
    gc.set_threshold(700)  # Python's default, which this suite raises.
    gc.callbacks.append(collect)
    try:
        trainer = fit(module, callback(every_n_steps=1), max_steps=4)
    finally:
        gc.callbacks.remove(collect)
        gc.set_threshold(*threshold)
    assert len(made) > 3000
    assert list(module.table) == made
    assert trainer.logger.scores()[:5] == diagonal(*range(5))


def test_a_long_buffer_may_grow_just_as_its_latest_items_are_read():
    class Interrupted(deque):
        def __reversed__(self):
            latest = super().__reversed__()
            if len(self) == 1000:
                self.append(1)
            return latest

    assert measure(Interrupted([1] * 1000)) == measure(deque([1] * 1001))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
@pytest.mark.parametrize("method", ["log", "log_dict"])
def test_what_forward_logs_during_an_evaluation_enters_no_metric(method, options):
    class Logs(Climber):
        def forward(self, obs):
            arguments = ("q", obs.mean()) if method == "log" else ({"q": obs.mean()},)
            getattr(self, method)(*arguments, on_step=False, on_epoch=True, batch_size=1)
            return self.actor(obs)

        def training_step(self, batch, batch_idx):
            self(torch.full((1, 1), 7.0))
            return super().training_step(batch, batch_idx)

    trainer = fit(Logs(batches=5), callback(every_n_steps=2, **options), max_epochs=1)
    assert trainer.callback_metrics["q"] == 7
    assert trainer.logger.scores() == diagonal(0, 2, 4, 5)


def test_a_checkpoint_that_is_saved_during_an_evaluation_holds_the_live_and_the_averaged_weights_as_they_are():
    class Requeues(Echo):
        def step(self, action):
            if trainer.global_step == 3:
                trainer.save_checkpoint("requeue.ckpt")
            return super().step(action)

    trainer = trainer_with(callback(Requeues, every_n_steps=3), WeightAveraging(), max_steps=4)
    trainer.fit(Climber())
    assert weight_in("requeue.ckpt") == 2  # The average of 1, 2 and 3.
    assert torch.load("requeue.ckpt", weights_only=True)["current_model_state"]["actor.weight"] == 3
    assert (3, 2) in trainer.logger.scores()


class Exports(Climber):
    @property
    def exported(self):
        gain = self.actor.weight.item()
        return lambda obs: obs * gain


def folded(module):
    gain = module.actor.weight.item()
    return lambda obs: obs * gain


@pytest.mark.parametrize("options", [{}, {"background": True}])
@pytest.mark.parametrize("policy", ["actor", "exported", folded, lambda module: lambda obs: module.actor(obs)])
def test_the_average_is_scored_however_the_policy_is_named(policy, options):
    trainer = fit(Exports(), callback(policy=policy, every_n_steps=3, **options), WeightAveraging(), max_steps=6)
    assert trainer.logger.scores()[:3] == [(0, 0), (3, 2), (6, 3.5)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_the_modules_override_of_train_switches_the_copy_of_its_actor_only(options):
    spy = Spy()

    class Noisy(Climber):
        def train(self, mode=True):
            self.actor.scores = {0: 9.0, 1: 9.0} if mode else None
            return super().train(mode)

        def training_step(self, batch, batch_idx):
            spy(self.actor.scores)
            return super().training_step(batch, batch_idx)

    trainer = fit(Noisy().train(), callback(policy="actor", **options), max_steps=1)
    assert (trainer.logger.scores(), spy.seen) == (diagonal(0, 1), [{0: 9.0, 1: 9.0}])


class Node:
    def __init__(self, previous):
        self.previous = previous


def chain(length):
    node = None
    for _ in range(length):
        node = Node(node)
    return node


HEAVY = {
    "linked objects": chain,
    "tuples": lambda length: [(torch.zeros(4), torch.zeros(1), 0.0) for _ in range(length)],
    "records": lambda length: [Node(np.zeros(4)) for _ in range(length)],
}


@pytest.mark.parametrize("policy", [None, "actor"])
@pytest.mark.parametrize("kind", HEAVY)
def test_data_that_the_policy_never_names_is_not_walked(kind, policy, monkeypatch):
    visit, visits = Structure._visit, []
    monkeypatch.setattr(Structure, "_visit", lambda *arguments: visits.append(1) or visit(*arguments))

    def count(length):
        module = Climber()
        module.experience = HEAVY[kind](length)
        visits.clear()
        fit(module, callback(policy=policy), max_steps=2)
        return len(visits)

    assert count(4000) == count(1000)


def test_a_look_ahead_on_a_shallow_copy_of_trainings_env_leaves_that_env_alone():
    class LooksAhead(Climber):
        def __init__(self):
            super().__init__()
            self.env = Echo(length=99)
            self.env.reset()

        def training_step(self, batch, batch_idx):
            copy.copy(self.env).step([0])
            self.env.step([self.actor(torch.ones(1, 1)).item()])
            return super().training_step(batch, batch_idx)

    fit(module := LooksAhead(), callback(env_kwargs={"length": 1}), max_steps=5)
    assert module.env.t == 5
