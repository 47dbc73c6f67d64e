"""Ordinary checkpoints open, and nothing that a checkpoint names is run."""

import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from rl_eval_callback import EvalError, load_normalizer, restore_normalizer
from tests.checkpoints.test_checkpoints import Explores, make_pendulum
from tests.commands import CLIMBER, KEY, command, json_of, plant, train, write
from tests.fakes import Echo
from tests.training import Actor, Climber, Climbs, callback

HERE = "tests.checkpoints.test_checkpoints_as_data"
ECHO = ["--env", "tests.fakes.Echo", "--num-episodes", 1]


class Remembers(Climber):
    given = None

    def __init__(self, **hparams):
        super().__init__()
        Remembers.given = hparams


def reaching_the_constructor(*flags, **hparams):
    write("saved/a.ckpt", hyper_parameters=hparams)
    output = command("saved", "--module", f"{HERE}.Remembers", *ECHO, *flags)
    return Remembers.given, output.err


@dataclass
class Schema:
    width: int = 8


class Opens:
    def __reduce__(self):
        return open, ("imported", "w")


@pytest.fixture
def resolver_calls(monkeypatch):
    calls = []
    monkeypatch.setitem(BaseContainer._resolvers, "spy", lambda *_: calls.append(1) or 5)
    return calls


ORDINARY = [
    *(np.float32(0.5), np.int64(3), np.bool_(True), np.dtype("int16"), np.float32, Path("runs/a"), frozenset({1})),
    *(Namespace(rate=np.float64(0.1)), SimpleNamespace(a=[1]), AttributeDict(a=1), {Path("a"): b""}, "${root}/runs"),
    *(OmegaConf.create({"a": [1, None, {"b": Path("c")}], "d": "???"}), OmegaConf.create([1.5])),
]


@pytest.mark.parametrize("value", ORDINARY, ids=lambda value: type(value).__name__)
def test_an_ordinary_hparam_reaches_the_constructor_as_it_was(value):
    found = reaching_the_constructor(value=value)[0]["value"]
    assert (type(found), found) == (type(value), value)


def test_arrays_keep_their_type_and_layout():
    arrays = [np.asfortranarray([[1, 2, 3], [4, 5, 6]], np.int16), np.zeros((0, 2), np.float16), np.array(["a", "bc"])]
    for found, array in zip(reaching_the_constructor(arrays=arrays)[0]["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


def test_references_are_followed_also_out_of_the_part_that_was_saved():
    net = {"width": "${sizes.${size}}", "name": "mlp-${.width}", "schema": Schema(), "sizes": "${sizes}"}
    whole = OmegaConf.create({"size": "small", "sizes": {"small": 4}, "net": net})
    found = reaching_the_constructor(cfg=whole.net)[0]["cfg"]
    assert found == {"width": 4, "name": "mlp-4", "schema": {"width": 8}, "sizes": {"small": 4}}


def test_no_resolver_runs_although_the_project_allows_omegaconf_and_the_user_is_told(resolver_calls):
    config = OmegaConf.create({"out": {"dir": "${spy:x}"}, "log": "${out.dir}/log", "width": 4})
    with torch.serialization.safe_globals([DictConfig]):
        found, told = reaching_the_constructor(cfg=config)
        assert DictConfig in torch.serialization.get_safe_globals()
    assert (found["cfg"].log, found["cfg"].width, resolver_calls) == ("<unresolved>{spy:x}/log", 4, [])
    assert "cfg.out.dir, cfg.log" in told
    assert reaching_the_constructor("--trust-all", cfg=config)[0]["cfg"].log == "5/log"


class Configured(Climber):
    def __init__(self, cfg):
        super(Climbs, self).__init__()
        self.save_hyperparameters(cfg)
        self.actor, self.batches, self.stride, self.env_steps = Actor(), None, cfg.stride, 0


def test_hparams_that_are_one_config_are_given_as_one():
    config = OmegaConf.create(
        {"stride": 1, "eval": {"env": "tests.fakes.Echo", "env_kwargs": {"value": "${n}"}}, "n": 4}
    )
    train(module=Configured(config))
    (line,) = json_of("saved", "--module", f"{HERE}.Configured", "--trust", "tests.fakes.Echo")
    assert line["metrics"]["avg_reward"] == 4


def as_config(table):
    with suppress(Exception):
        return OmegaConf.create(table, flags={"allow_objects": True})
    return table


@pytest.mark.parametrize("holder", [list, np.array, deque, as_config])
def test_an_hparam_that_is_not_data_needs_trust_all(holder):
    write("saved/a.ckpt", hyper_parameters={"value": holder([Opens()])})
    assert "`--trust-all`" in command("saved", *CLIMBER, *ECHO, status=1).err
    assert not Path("imported").exists()


def test_an_object_that_the_module_saved_beside_its_weights_needs_trust_all():
    write("saved/a.ckpt", buffer=Opens())
    assert "`--trust-all`" in command("saved", *CLIMBER, *ECHO, status=1).err
    assert not Path("imported").exists()


class KeepsStatistics(Climber):
    def on_load_checkpoint(self, checkpoint):
        self.mean = checkpoint["mean"]

    def forward(self, obs):
        return obs - float(self.mean[0])


def test_the_modules_hook_gets_the_arrays_that_it_saved():
    write("saved/a.ckpt", mean=np.array([0.25]))
    assert json_of("saved", "--module", f"{HERE}.KeepsStatistics", *ECHO)[0]["metrics"]["avg_reward"] == 0.75


def test_trust_all_loads_anything():
    assert reaching_the_constructor("--trust-all", schema=Schema(3))[0] == {"schema": Schema(3)}


def test_what_the_module_never_reads_does_not_stand_in_the_way():
    others = {"datamodule_hyper_parameters": {"_target_": "planted.make"}, "callbacks": {"Other": {"a": Opens()}}}
    write("saved/a.ckpt", weight=2, optimizer_states=[Opens()], notes="planted:0", **others)
    assert json_of("saved", *CLIMBER, *ECHO)[0]["metrics"]["avg_reward"] == 2
    assert not Path("imported").exists()


@pytest.mark.parametrize("kind", ["unrelated", "imported", "folder"])
def test_a_tag_is_no_import_path(kind, monkeypatch):
    if kind == "imported":
        monkeypatch.setitem(sys.modules, "model", sys.modules[__name__])
    elif kind == "folder":
        Path("model").mkdir()
    assert reaching_the_constructor(artifact="model:latest")[0] == {"artifact": "model:latest"}


def test_statistics_are_read_beside_any_hparams(resolver_calls):
    module = Explores(cfg=OmegaConf.create({"a": 1}), rate=np.float32(1), folder=Path(), flags=Namespace(a=1))
    train(callback(make_pendulum, policy="net", normalizer="envs"), module=module)
    checkpoint = torch.load("saved/step=1.ckpt", weights_only=False)
    checkpoint["hyper_parameters"] |= {"other": Opens(), "cfg": OmegaConf.create({"a": "${spy:}"})}
    torch.save(checkpoint, "a.ckpt")
    assert load_normalizer("a.ckpt").samples == pytest.approx(4, abs=0.01)  # A reset and a step, of two envs.
    restore_normalizer("a.ckpt", envs := Explores().envs)
    assert envs.envs[0].obs_rms.count > 1.5
    assert not resolver_calls
    assert not Path("imported").exists()


def test_a_file_that_does_not_open_as_data_says_what_to_pass():
    write("a.ckpt", hyper_parameters={"recent": deque([1])})
    with pytest.raises(EvalError, match=r"a\.ckpt cannot be opened.*weights_only=False"):
        load_normalizer("a.ckpt")


def use_carelessly(value, depth=0):
    """Hands all text to Gymnasium, and all tables to Hydra."""
    value = vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
    value = value.tolist() if isinstance(value, np.ndarray) else value
    with suppress(Exception):
        if isinstance(value, str | bytes | Path):
            gym.make(value.decode() if isinstance(value, bytes) else str(value))
        elif isinstance(value, dict | DictConfig) and depth < 4:
            use_carelessly(list(instantiate(dict(value)).values()), depth + 1)
    for item in value if isinstance(value, Mapping | list | tuple | set | ListConfig) else ():
        use_carelessly(item, depth + 1)
        with suppress(Exception):
            use_carelessly(value[item] if isinstance(value, Mapping) else None, depth + 1)


class Careless(Climber):
    def __init__(self, **hparams):
        super().__init__()
        use_carelessly(hparams)

    def on_load_checkpoint(self, checkpoint):
        use_carelessly([checkpoint.get("notes"), checkpoint["callbacks"].get(KEY, {}).get("settings")])


def careless_env(**keywords):
    use_carelessly(keywords)
    return Echo()


IDS = st.sampled_from(["0", "", "make", "Pole-v1", "a/b c"]).map("planted:{}".format)
SPELLED = st.sampled_from([{"a": "${spy:}"}, {"a": "spy", "b": "${${a}:}"}, {"a": "plan", "b": "${a}ted:0"}])
PAYLOADS = st.one_of(
    SPELLED.map(OmegaConf.create),
    st.builds(lambda text, form: form(text), IDS, st.sampled_from([str, str.encode, Path, np.str_, np.array])),
    st.sampled_from(["planted.make", "${spy:}", r"\${spy:}"]),
    st.sampled_from([{"_target_": "planted.make"}, {"a": "planted.make", "b": {"_target_": "${..a}"}}]),
    st.sampled_from([{"a": "plan", "b": "${.a}ted:0"}, {"a": "$", "b": "{spy:}", "c": "${.a}${.b}"}]),
)
KEYS = st.sampled_from(
    [
        *("env", "eval_env", "eval.env", "eval", "cfg", "tasks", "eval_tasks", "env_kwargs", "reset_options"),
        *("success", "episode_metrics", "policy", "_target_", "_instantiator", "id", "planted:0"),
    ]
)


TABLES = [dict, OrderedDict, AttributeDict, as_config, lambda table: Namespace(**table)]
NESTED = st.recursive(
    PAYLOADS,
    lambda inner: st.one_of(
        st.builds(lambda key, item, form: form({key: item}), KEYS, inner, st.sampled_from(TABLES)),
        st.builds(lambda item, form: form([item]), inner, st.sampled_from([list, tuple])),
    ),
    max_leaves=4,
)
PLACES = st.sampled_from(["hyper_parameters", "hparams", "module_arguments", "notes", "settings", "env_kwargs"])


def test_no_id_key_or_nesting_gets_code_run_without_trust(resolver_calls, monkeypatch):
    imported = plant()
    monkeypatch.syspath_prepend(Path.cwd())
    train(callback(num_episodes=1))
    statuses = []

    @settings(max_examples=250, suppress_health_check=list(HealthCheck))
    @given(PLACES, KEYS, NESTED, st.booleans())
    def check(place, key, value, has_state):
        checkpoint = torch.load("saved/step=1.ckpt")
        stored = checkpoint["callbacks"][KEY]["settings"]
        stored["env"] = f"{HERE}:careless_env"
        tables = {"settings": stored, "env_kwargs": stored["env_kwargs"]}
        (tables[place] if place in tables else checkpoint.setdefault(place, {}))[key] = value
        if not has_state and place not in tables:
            checkpoint["callbacks"] = {"other": {}}
        torch.save(checkpoint, "a.ckpt")
        flags = ["--module", f"{HERE}.Careless", "--trust", f"{HERE}:careless_env"]
        statuses.append(command("a.ckpt", *flags, status=None).status)
        assert not imported.exists()
        assert not resolver_calls

    check()
    assert set(statuses) == {0, 1}
    use_carelessly({"a": "plan", "b": "${.a}ted:0", "c": "${spy:}"})  # The test can see what it looks for.
    assert imported.exists()
    assert resolver_calls
    del sys.modules["planted"]
