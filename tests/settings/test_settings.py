"""Settings as people type them."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from rl_eval_callback import EvalError, Evaluator, RLEvalCallback, evaluate
from rl_eval_callback.settings import Settings
from tests.fakes import Corridor, zeros


@pytest.mark.parametrize(
    "value",
    [10_000, "1e4", 1e4, "10_000", " 10000 ", "1.0e+4", np.int64(10_000), np.float32(1e4), torch.tensor(10_000)],
)
def test_a_count_is_the_same_however_it_is_written(value):
    settings = Evaluator(Corridor, num_episodes=value, seed=value).settings
    assert (settings.num_episodes, type(settings.seed)) == (10_000, int)


@pytest.mark.parametrize(
    ("value", "expected"), [("false", False), ("False", False), (np.True_, True), ("no", False), (0, False)]
)
def test_a_flag_is_the_same_however_it_is_written(value, expected):
    assert Evaluator(Corridor, deterministic=value).settings.deterministic is expected


def test_omegaconf_containers_become_plain_ones():
    config = OmegaConf.create({"n": 4, "kwargs": {"lengths": ["${n}"]}, "keys": {"cost": "sum"}, "names": ["a"]})
    settings = Evaluator(Corridor, env_kwargs=config.kwargs, info_keys=config["keys"]).settings
    assert (settings.env_kwargs, type(settings.env_kwargs["lengths"])) == ({"lengths": [4]}, list)
    assert settings.info_keys == {"cost": "sum"}
    assert Evaluator(Corridor, info_keys=config.names).settings.info_keys == {"a": "last"}


def test_one_info_key_need_not_be_in_a_list():
    assert Evaluator(Corridor, info_keys="cost").settings.info_keys == {"cost": "last"}


@pytest.mark.parametrize("build", [Evaluator, RLEvalCallback, lambda env, **given: evaluate(zeros, env, **given)])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_episode": 3}, "Did you mean 'num_episodes'"),
        ({"n_eval_episodes": 3}, "called 'num_episodes'"),
        ({"num_episodes": 0}, "between 1 and"),
        ({"num_episodes": 10**12}, "between 1 and 10,000,000"),
        ({"num_episodes": "1e999999999"}, "between 1 and"),
        ({"num_workers": 10**6}, "between 0 and 1,024"),
        ({"num_episodes": 2.5}, "whole number"),
        ({"num_episodes": True}, "whole number"),
        ({"num_episodes": "1,000"}, "whole number"),
        ({"seed": float("nan")}, "whole number"),
        ({"seed": -1}, "between 0 and"),
        ({"deterministic": "maybe"}, "true or false"),
        ({"info_keys": {"cost": "total"}}, "one of last, sum, mean, max"),
        ({"backend": "dask"}, "one of local, ray"),
        ({"env_kwargs": "g=1"}, "mapping"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_built(build, given, message):
    with pytest.raises(EvalError, match=message):
        build(lambda: pytest.fail("built"), **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"eval_freq": 5}, "called 'every_n_steps'"),
        ({"every_n_steps": 1, "every_n_epochs": 1}, "Keep one"),
        ({"prefix": ""}, "prefix"),
    ],
)
def test_a_bad_callback_setting_is_refused(given, message):
    with pytest.raises(EvalError, match=message):
        RLEvalCallback("CartPole-v1", **given)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("CartPole-v9", "cannot make the env 'CartPole-v9'"),
        ("Arcade/Zork-v5", "import that package"),
        ("tests.fakes.Coridor", "cannot be imported"),
        ("no_such_package:make", "cannot be imported"),
        (3, "must be a Gymnasium id"),
        (lambda: None, "returned None"),
        (lambda size: None, "missing 1 required"),
    ],
)
def test_a_bad_env_is_refused(env, message):
    with pytest.raises(EvalError, match=message):
        evaluate(zeros, env)


@pytest.mark.parametrize("given", [{"env_kwargs": {"lengths": (1,)}}, {"num_workers": 1}])
def test_what_needs_an_env_to_be_built_is_refused_for_a_built_one(given):
    with pytest.raises(EvalError, match="already built"):
        Evaluator(Corridor(), **given)


def test_auto_workers_are_the_usable_cores(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert Settings.parse({"num_workers": " Auto"}).num_workers == 1


@pytest.mark.parametrize("name", ["n_latency_steps", "n_warmup_steps", "num_layers"])
def test_a_name_that_only_shares_words_with_a_setting_gets_no_false_friend(name):
    with pytest.raises(EvalError, match=f"no setting '{name}'. The settings are"):
        Settings.parse({name: 1})


@pytest.mark.parametrize(
    ("slip", "setting"),
    [("n_act_steps", "n_action_steps"), ("n_workers", "num_workers"), ("videos", "num_videos"), ("sead", "seed")],
)
def test_a_slip_is_pointed_to_its_setting(slip, setting):
    with pytest.raises(EvalError, match=f"Did you mean '{setting}'"):
        Settings.parse({slip: 1})
