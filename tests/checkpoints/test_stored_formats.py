"""What released versions stored opens whole, and repeats its score."""

import pytest
import torch

from rl_eval_callback import evaluate, load_normalizer, restore_normalizer
from rl_eval_callback.checkpoints import migrated
from tests.commands import KEY, json_of
from tests.stored_normalizers import DATA, KINDS, pendulum
from tests.stored_policies import FORMS, SUITE, Clips
from tests.training import callback, fit, trainer_with

FORMATS = (1, 2, 3)


def state_in(path):
    return torch.load(path, weights_only=True)["callbacks"][KEY]


def stored_score(path):
    return pytest.approx(state_in(path)["last"]["metrics"]["avg_reward"], rel=1e-5)  # It was made on another CPU.


def by_the_command(cls, path, *flags):
    (line,) = json_of(path, "--module", f"{cls.__module__}.{cls.__name__}", *flags)
    return line["metrics"]


def by_validating(cls, path, evaluation):
    module = type(cls.__name__, (cls,), {"validation_step": lambda self, batch, batch_idx: None})()
    trainer_with(evaluation).validate(module, [0], ckpt_path=path, verbose=False)
    return evaluation.result.metrics


def assert_repeats_its_score(cls, path):
    def score():
        return evaluate(module.net, pendulum, normalizer=module.norm, num_episodes=2).metrics["avg_reward"]

    module = cls()
    module.net.load_state_dict(cls.load_from_checkpoint(path).net.state_dict())
    assert score() != stored_score(path)
    restore_normalizer(path, module.norm)
    assert score() == stored_score(path)
    flags = ["--env", "tests.stored_normalizers.pendulum", "--normalizer", "norm"]
    assert by_the_command(cls, path, *flags)["avg_reward"] == stored_score(path)
    evaluation = callback(pendulum, policy="net", normalizer="norm")
    assert by_validating(cls, path, evaluation)["avg_reward"] == stored_score(path)


def assert_an_envs_statistics_deploy_and_resume(cls, path):
    net = cls.load_from_checkpoint(path).net
    deployed = evaluate(net, pendulum, normalizer=load_normalizer(path), num_episodes=2)
    assert deployed.metrics["avg_reward"] == stored_score(path)
    module = cls()
    module.move = lambda: None  # So one more step leaves the score as it was.
    trainer = fit(module, callback(pendulum, policy="net", normalizer="norm"), ckpt_path=path, max_steps=4)
    assert trainer.logger.scores() == [(4, stored_score(path))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number", FORMATS)
def test_a_released_checkpoint_repeats_its_score_with_each_kind_of_normalizer(number, kind):
    path = DATA / f"format-{number}-{kind}.ckpt"
    assert state_in(path)["format"] == number
    assert_repeats_its_score(KINDS[kind], path)


@pytest.mark.parametrize("number", FORMATS)
def test_a_released_checkpoint_gives_an_envs_statistics_to_a_deployed_policy_and_to_a_resume(number):
    assert_an_envs_statistics_deploy_and_resume(KINDS["env"], DATA / f"format-{number}-env.ckpt")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("number", FORMATS[1:])
def test_a_checkpoint_repeats_its_score_with_each_form_of_statistics_inside_the_policy(number, form):
    cls, path = FORMS[form], DATA / f"format-{number}-policy-{form}.ckpt"
    blank = evaluate(cls.load_from_checkpoint(path).act, pendulum, num_episodes=2)
    assert blank.metrics["avg_reward"] != stored_score(path)
    assert by_the_command(cls, path, "--env", "tests.stored_normalizers.pendulum")["avg_reward"] == stored_score(path)
    assert by_validating(cls, path, callback(pendulum, policy="act"))["avg_reward"] == stored_score(path)


def test_format_2_repeats_every_metric_of_a_suite_that_was_played_clipped():
    path = DATA / "format-2-suite.ckpt"
    stored = state_in(path)["last"]["metrics"]
    trusted = [f"--trust=tests.stored_policies:{name}" for name in ("Pushed", "stays_up", "best_reward")]
    for metrics in (by_the_command(Clips, path, *trusted), by_validating(Clips, path, callback(**SUITE))):
        assert {name: metrics[name] for name in stored} == pytest.approx(stored, rel=1e-5)
    assert by_the_command(Clips, path, *trusted, "--no-clip-actions")["avg_reward"] != stored_score(path)


def test_a_resume_of_format_2_pays_the_score_it_owes_names_the_lost_one_and_keeps_the_best():
    path, module = DATA / "format-2-suite.ckpt", Clips()
    module.env_steps = 36
    with pytest.warns(UserWarning, match=r"steps \[30\] were pending"):
        trainer = fit(module, callback(**SUITE), ckpt_path=path, max_steps=14)
    assert trainer.logger.scores() == [(36, stored_score(path)), (42, stored_score(path))]
    trainer.save_checkpoint("resumed.ckpt")
    assert state_in("resumed.ckpt")["best_success"] == state_in(path)["best_success"]


@pytest.mark.parametrize("kind", KINDS)
def test_todays_format_repeats_its_score(kind, tmp_path):
    trainer = fit(KINDS[kind](), callback(pendulum, policy="net", normalizer="norm"), max_steps=3)
    trainer.save_checkpoint(tmp_path / "today.ckpt")
    assert_repeats_its_score(KINDS[kind], tmp_path / "today.ckpt")


@pytest.mark.parametrize(("episodes", "rows"), [(8, 8), (100, 32)])
def test_format_1_sampled_on_up_to_32_rows(episodes, rows):
    settings = {"deterministic": False, "num_envs": None, "num_episodes": episodes}
    assert migrated({"format": 1, "settings": settings})["settings"]["num_envs"] == rows
