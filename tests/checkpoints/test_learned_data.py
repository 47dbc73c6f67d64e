"""What a policy or a normalizer has learned beside its weights comes back through every door."""

import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rl_eval_callback import EvalError, restore_normalizer, restore_policy
from rl_eval_callback.checkpoints.data.decoding import Decoder
from rl_eval_callback.checkpoints.data.encoding import Encoder
from tests.checkpoints.doors import DOORS, Tested, ranked, through
from tests.commands import KEY
from tests.training import callback, fit, trainer_with

Pair = namedtuple("Pair", "mean std")
NAMED = {"policy": "head", "normalizer": "scaler"}
WHERE = pytest.mark.parametrize("settings", [{}, NAMED], ids=["inside the policy", "named normalizer"])


def total(value):
    """A number that each part of the value adds to."""
    if value is None:
        return 0.0
    if isinstance(value, str):
        return float(len(value))
    if hasattr(value, "keys"):
        return sum((total(key) + 2 * total(item) for key, item in value.items()), 0.5)
    if isinstance(value, set | frozenset):
        return sum(sorted(map(total, value)), 0.25)
    if isinstance(value, list | tuple | deque):
        return sum(((at + 1) * total(item) for at, item in enumerate(value)), 0.125)
    return (
        total(vars(value))
        if isinstance(value, SimpleNamespace)
        else float(value.sum() if hasattr(value, "sum") else value)
    )


class Scaler:
    def __init__(self, table):
        self.table = table

    def normalize(self, obs):
        return obs * total(getattr(self, "table", None))


class Scales(Tested):
    """On `Echo` it scores the total of its scaler's table."""

    def __init__(self, case):
        super().__init__(case=case)
        self.scaler = Scaler(self.tables()[0])

    def tables(self):
        return CASES[self.hparams.case]()

    def head(self, obs):
        return obs

    def forward(self, obs):
        return self.scaler.normalize(obs)

    def learn(self):
        self.scaler.table = self.tables()[1]


CASES = {
    "tuple of arrays": lambda: ((np.zeros(2), np.zeros(2)), (np.ones(2), np.zeros(2))),
    "mask": lambda: (np.zeros(4, bool), np.array([True, False, True, True])),
    "list of floats": lambda: ([0.0] * 4, [0, 0.25, 1, 0.5]),
    "17 arrays": lambda: ({at: np.zeros(2) for at in range(17)}, {at: np.ones(2) for at in range(17)}),
    "Q-table": lambda: ({}, {(at, at % 3): np.full(2, at / 4) for at in range(5000)}),
    "whole number": lambda: (1, 7),
    "array that grows": lambda: (np.zeros((1, 4)), np.ones((2, 4))),
    "five million values": lambda: (np.zeros(5_000_000, np.float32), np.ones(5_000_000, np.float32)),
    "nothing yet": lambda: (None, Pair(torch.ones(2), {"a", "bc"})),
    "text": lambda: ("", "greedy"),
}


@WHERE
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_state_repeats_its_score(case, settings):
    path, score = ranked(Scales(case), **settings)
    assert score == pytest.approx(total(CASES[case]()[1]))
    assert through("validate", Scales, path, **settings) == score


def generated(rng, depth=0):
    leaves = [
        lambda: rng.randrange(9),
        lambda: rng.random(),
        lambda: rng.random() < 0.5,
        lambda: "x" * rng.randrange(4),
        lambda: None,
        lambda: np.float32(rng.random()),
        lambda: np.full(rng.choice([(), (3,), (2, 40)]), rng.randrange(1, 4), rng.choice(["f4", "f8", "u2", "?"])),
        lambda: torch.full((rng.randrange(1, 3),), rng.randrange(1, 4), dtype=rng.choice([torch.half, torch.long])),
        lambda: {rng.randrange(9) for _ in range(2)},
    ]
    if depth == 3 or (depth and rng.random() < 0.4):
        return rng.choice(leaves)()
    items = [generated(rng, depth + 1) for _ in range(rng.randrange(3))]
    keyed = {rng.choice([at, "k" * at, (at, "a.b")]): item for at, item in enumerate(items)}
    return rng.choice([items, tuple(items), deque(items, 4), keyed, OrderedDict(keyed), defaultdict(list, keyed)])


class Generated(Scales):
    """Training keeps some of what the constructor made, changes some in place, and replaces the rest."""

    def tables(self):
        return [generated(random.Random(self.hparams.case))]

    def learn(self):
        rng = random.Random(-self.hparams.case - self.global_step)

        def changed(value):
            how = rng.random()
            if how < 0.2:
                return generated(rng, 1)
            if isinstance(value, dict | list):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    value[key] = changed(value[key])
                value.update({"new": 3}) if isinstance(value, dict) else value.append(3)
            elif isinstance(value, np.ndarray | torch.Tensor) and how < 0.8:
                value[...] = 0
            return tuple(map(changed, value)) if isinstance(value, tuple) else value

        self.scaler.table = changed(self.scaler.table)


@pytest.mark.parametrize("seed", range(1, 25))
def test_a_generated_nesting_gives_the_ranked_score_through_every_door(seed):
    settings = NAMED if seed % 2 else {}
    path, score = ranked(Generated(seed), **settings)
    assert {door: through(door, Generated, path, **settings) for door in DOORS} == dict.fromkeys(DOORS, score)


@pytest.mark.parametrize("seed", range(60))
def test_data_comes_back_from_a_file_with_its_types(seed):
    value = generated(random.Random(seed)), TensorDict({"a": {"b": torch.ones(2)}}, [2]), np.array(["a", "bc"])
    torch.save(Encoder()(value), "data.pt")
    assert repr(Decoder()(torch.load("data.pt", weights_only=True))) == repr(value)


class FromSetup(Scales):
    def __init__(self, case="mask"):
        super().__init__(case)
        del self.scaler.table

    def setup(self, stage):
        if stage == "fit" and not self.is_done:
            self.scaler = Scaler({"mean": torch.ones(3)})

    def learn(self):
        pass


@WHERE
@pytest.mark.parametrize("door", DOORS)
def test_statistics_that_arrive_in_setup_reach_a_module_that_has_none(door, settings):
    path, score = ranked(FromSetup(), **settings)
    assert through(door, FromSetup, path, **settings) == score == 10.5


class MakesItsObjectLate(Scales):
    def learn(self):
        self.scaler.table = SimpleNamespace(mean=np.ones(2))


@WHERE
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("skip_checks", [[], ["same_as_scored"]], ids=["with a sample", "without one"])
def test_what_has_no_place_in_the_rebuilt_module_is_never_skipped(door, settings, skip_checks, monkeypatch):
    monkeypatch.setattr(Scaler, "normalize", lambda self, obs: obs * float(np.sum(getattr(self.table, "mean", 1))))
    path, _ = ranked(MakesItsObjectLate("whole number"), skip_checks=skip_checks, **settings)
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["callbacks"][KEY]["settings"]["skip_checks"] = []
    torch.save(checkpoint, path)
    with pytest.raises(EvalError, match=r"table\.mean`, which the rebuilt module lacks"):
        through(door, MakesItsObjectLate, path, **settings)


class Forms(Tested):
    """Each form of holding a gain. Training takes it from 1 to 3."""

    def __init__(self, form):
        super().__init__(form=form)
        self.child, self.gain, self.hidden = torch.nn.Module(), np.ones(1, "f"), [torch.nn.Linear(1, 1, bias=False)]
        self.child.register_buffer("gain", torch.ones(1), persistent=False)
        torch.nn.init.ones_(self.hidden[0].weight)
        self.scaled = partial(lambda gain, obs: obs * torch.tensor(gain), np.ones(1, "f"))
        self.counts = defaultdict(lambda: defaultdict(lambda: 1.0))
        self.parts = {"call": abs, "gain": 1.0}

    def learn(self):
        self.child.gain += 1
        self.gain += 1
        self.hidden[0].weight.data += 1
        self.scaled.args[0][:] += 1
        self.counts["a"]["b"] += 1
        self.parts["gain"] += 1

    def transient_buffer(self, obs):
        return obs * self.child.gain

    def unregistered_weights(self, obs):
        return self.hidden[0](obs)

    def argument_of_a_partial(self, obs):
        return self.scaled(obs)

    def table_of_tables(self, obs):
        return obs * self.counts["a"]["b"] * self.counts["a"]["unseen"]

    def beside_a_function(self, obs):
        return self.parts["call"](obs) * self.parts["gain"]

    def converted_at_each_call(self, obs):
        self.gain = self.gain.astype("f")
        return obs * torch.tensor(self.gain)


@pytest.mark.parametrize("form", [name for name in vars(Forms) if "_" in name.strip("_")])
def test_wherever_the_policy_keeps_it(form):
    path, score = ranked(Forms(form), policy=form)
    assert through("restore_policy", Forms, path, policy=form) == score == 3


def wrapped(module):
    return partial(lambda gain, obs: obs * gain, float(module.gain[0]))


def test_a_selector_may_build_the_policy_from_what_the_module_has_learned():
    path, score = ranked(Forms(""), policy=wrapped)
    assert through("validate", Forms, path, policy=wrapped) == score == 3
    assert through("command", Forms, path, "--trust", f"{__name__}:wrapped") == 3


def test_a_method_that_takes_the_place_of_a_lambda_finds_the_same_data():
    path, _ = ranked(Forms(""), policy=lambda module: lambda obs: obs * module.child.gain)
    assert through("command", Forms, path, "--policy", "transient_buffer") == 3


def test_a_second_fit_goes_on_storing_what_the_first_has_learned():
    path, _ = ranked(module := Forms(""), policy="transient_buffer")
    deployed = Forms.load_from_checkpoint(path)
    restore_policy(path, deployed)
    for each in (module, deployed):
        each.is_done = True
        path, score = ranked(each, policy="transient_buffer")
        assert through("command", Forms, path) == score == 3


class Buffers(Scales):
    def __init__(self, case="whole number"):
        super().__init__(case)
        self.replay, self.scaler.history = deque(maxlen=99), np.zeros(100_000)

    def learn(self):
        super().learn()
        self.replay.append(np.ones(100_000))
        self.scaler.history += 1


class AddsToItsBuffer(Buffers):
    def forward(self, obs):
        self.replay.append(obs)
        return super().forward(obs)


@pytest.mark.parametrize("cls", [Buffers, AddsToItsBuffer])
def test_a_replay_buffer_is_not_stored(cls):
    path, score = ranked(cls())
    assert Path(path).stat().st_size < 50_000
    assert through("command", cls, path) == score == 7


def test_weights_in_numpy_are_scored_at_the_end_although_no_optimizer_has_stepped():
    class Evolves(Forms):
        def __init__(self):
            super().__init__("")
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.learn()

    evaluation = callback(policy="converted_at_each_call", step_counter="stride")
    fit(Evolves(), evaluation, max_epochs=1, limit_train_batches=5)
    assert evaluation.result.metrics["avg_reward"] == 6


def test_a_normalizer_that_was_built_with_its_statistics_can_be_filled_without_its_module():
    (module := Scales("mask")).is_done = True
    module.scaler.table = (np.ones(2), 3.0)
    path, _ = ranked(module, **NAMED)
    restore_normalizer(path, scaler := Scaler(None))
    assert repr(scaler.table) == "(array([1., 1.]), 3.0)"


class Guarded(Scales):
    shared = {"gain": 1.0}  # noqa: RUF012

    def __init__(self, case="whole number", table=None):
        super().__init__(case)
        self.save_hyperparameters({"table": {"gain": 1.0}})
        self.output_folder, self.options = "runs", self.hparams.table

    def forward(self, obs):
        return super().forward(obs) * self.shared["gain"] * self.hparams.table["gain"] * np.pi / np.pi


@pytest.mark.parametrize(
    "path",
    [
        *("module.output_folder", "module.unheard_of", "module.training", "module._modules", "module._trainer"),
        *("module._hparams", "module._hparams['case']", "module.hparams", "module.hparams.table['gain']"),
        *("module.scaler", "module.scaler.normalize", "module.scaler.__class__", "module.forward", "module.actor"),
        *("module.shared['gain']", "module.scaler.normalize.__globals__['total']", "total", "np.pi", "np"),
    ],
)
def test_a_strangers_checkpoint_cannot_write_outside_the_policys_own_data(path):
    checkpoint = torch.load(ranked(Guarded())[0], weights_only=True)
    checkpoint["callbacks"][KEY]["policy_arrays"][path] = {"value": 5, "digest": 0, "resumes": "always"}
    module = Guarded()
    with pytest.raises(EvalError, match=r"which the rebuilt module lacks|We never write to hparams"):
        restore_policy(checkpoint, module)
    assert module(torch.ones(1)) == 7
    assert (module.output_folder, module.training, module.hparams.case) == ("runs", True, "whole number")


@pytest.mark.parametrize("door", ["command", "restore_policy"])
def test_stored_text_is_vetted_as_hparams_are(door):
    checkpoint = torch.load(path := ranked(Scales("text"))[0], weights_only=True)
    checkpoint["callbacks"][KEY]["policy_arrays"]["module.scaler.table"]["value"] = "os:system"
    torch.save(checkpoint, path)
    with pytest.raises(EvalError, match="import path 'os:system'"):
        through(door, Scales, path)


def test_a_device_that_training_noted_as_text_is_not_forced_on_another_machine():
    class Notes(Tested):
        where = "cpu"

        def learn(self):
            self.where = "cuda:0"

        def forward(self, obs):
            return obs * bool(self.where)

    path, _ = ranked(Notes())
    trainer_with(callback()).validate(module := Notes(), ckpt_path=path, verbose=False)
    assert module.where == "cpu"


class Anneals(Tested):
    """Only a later step shows its hparam, so the sample cannot."""

    def __init__(self, gain=1.0):
        super().__init__(gain=gain)

    def learn(self):
        self.hparams.gain += 1

    def forward(self, obs, state=None):
        return obs * (1 if state is None else self.hparams.gain), obs


def test_an_hparam_that_training_has_changed_is_never_written_and_never_left_out_in_silence():
    settings = {"env_kwargs": {"length": 2}}
    path, score = ranked(Anneals(), **settings)
    assert through("validate", Anneals, path, **settings) == score == 4
    with pytest.raises(EvalError, match=r"_hparams\['gain'\].*`load_from_checkpoint`"):
        trainer_with(callback(**settings)).validate(module := Anneals(), ckpt_path=path, verbose=False)
    assert module.hparams.gain == 1


class Grows(Tested):
    def __init__(self):
        super().__init__()
        self.theta, self.by_bytes, self.lazy = np.zeros(2), {}, torch.nn.LazyLinear(1)
        self.view = self.theta[:1]

    @cached_property
    def one(self):
        return np.ones(1)

    def learn(self):
        self.theta += self.one
        self.late, self.by_bytes[np.ones(1, "f").tobytes()] = 10.0, 100.0

    def forward(self, obs):
        learned = self.view[0] * self.one[0] + getattr(self, "late", 0) + sum(self.by_bytes.values())
        return obs * float(learned) + 0 * self.lazy(obs)


def test_an_early_checkpoint_takes_back_what_a_later_one_has_given():
    trained = Grows()
    trained.lazy(torch.ones(1))
    ranked(trained, every_n_steps=1)
    for module in (Grows(), trained):
        for step, expected in ((2, 112), (0, 0), (1, 111)):
            trainer = trainer_with(callback())
            (scores,) = trainer.validate(module, ckpt_path=f"ranked/step={step}.ckpt", verbose=False)
            assert scores["eval/avg_reward"] == expected


def test_a_table_whose_factory_the_module_lacks_is_refused():
    class Fills(Scales):
        def learn(self):
            self.scaler.table = defaultdict(lambda: 1.0, {1: 2.0})

    path, _ = ranked(Fills("nothing yet"))
    with pytest.raises(EvalError, match="in the constructor"):
        through("validate", Fills, path)


def test_a_long_table_comes_back_with_its_types():
    table = {(np.int64(at), at % 2): np.full(2, at, np.float32) for at in range(100)}, list(map(np.float32, range(70)))
    torch.save(Encoder()(table), "data.pt")
    assert repr(Decoder()(torch.load("data.pt", weights_only=True))) == repr(table)


class Normed(Tested):
    """At first, the `weight` that the hook sets shares its memory with the one that is trained."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.utils.spectral_norm(torch.nn.Linear(1, 1))

    def learn(self):
        self.layer(torch.ones(1)).detach(), self.layer.weight.detach_()

    def forward(self, obs):
        return self.layer(obs) + 0 * self.layer.weight


def test_a_restore_never_writes_to_the_weights_through_a_view():
    path, _ = ranked(trained := Normed())
    restore_policy(path, deployed := Normed.load_from_checkpoint(path))
    assert deployed.layer.weight_orig == trained.layer.weight_orig


def test_a_tensor_that_validation_has_restored_can_be_updated_by_a_later_fit():
    path, _ = ranked(Scales("nothing yet"))
    trainer_with(callback()).validate(module := Scales("nothing yet"), ckpt_path=path, verbose=False)
    assert module.scaler.table.mean.add_(1).tolist() == [2, 2]
