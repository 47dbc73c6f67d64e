"""What released versions stored opens whole, and repeats its score."""

import json

import pytest
import torch

from rl_eval_callback import RLEvalCallback, evaluate, restore_normalizer
from rl_eval_callback.checkpoints import migrated
from rl_eval_callback.cli import main
from tests.stored_normalizers import DATA, KINDS, pendulum
from tests.training import callback, fit


def stored_score(path):
    state = torch.load(path, weights_only=True)["callbacks"][RLEvalCallback().state_key]
    return pytest.approx(state["last"]["metrics"]["avg_reward"], rel=1e-5)  # It was made on another CPU.


def assert_repeats_its_score(cls, path, capsys):
    def score():
        return evaluate(module.net, pendulum, normalizer=module.norm, num_episodes=2).metrics["avg_reward"]

    module = cls()
    module.net.load_state_dict(cls.load_from_checkpoint(path).net.state_dict())
    assert score() != stored_score(path)
    restore_normalizer(path, module.norm)
    assert score() == stored_score(path)
    capsys.readouterr()
    names = ["--module", f"{cls.__module__}.{cls.__name__}", "--env", "tests.stored_normalizers.pendulum"]
    assert main([str(path), *names, "--normalizer", "norm", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["avg_reward"] == stored_score(path)


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_repeats_its_score(kind, capsys):
    assert_repeats_its_score(KINDS[kind], DATA / f"format-1-{kind}.ckpt", capsys)


@pytest.mark.parametrize("kind", KINDS)
def test_todays_format_repeats_its_score(kind, capsys, tmp_path):
    trainer = fit(KINDS[kind](), callback(pendulum, policy="net", normalizer="norm"), max_steps=3)
    trainer.save_checkpoint(tmp_path / "today.ckpt")
    assert_repeats_its_score(KINDS[kind], tmp_path / "today.ckpt", capsys)


@pytest.mark.parametrize(("episodes", "rows"), [(8, 8), (100, 32)])
def test_format_1_sampled_on_up_to_32_rows(episodes, rows):
    settings = {"deterministic": False, "num_envs": None, "num_episodes": episodes}
    assert migrated({"format": 1, "settings": settings})["settings"]["num_envs"] == rows
