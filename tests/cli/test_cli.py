"""The `rl-eval` command."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import RLEvalCallback
from rl_eval_callback.cli import main
from tests.checkpoints.test_checkpoints import Explores, make_pendulum, saved_by
from tests.fakes import SEED, Echo
from tests.training import Actor, Climber, callback, fit

PENDULUM = [
    "--module",
    "tests.checkpoints.test_checkpoints.Explores",
    "--env",
    "tests.checkpoints.test_checkpoints.make_pendulum",
]
CLIMBER = ["--module", "tests.training.Climber"]
ECHO = [*CLIMBER, "--env", "tests.fakes.Echo"]
KEY = RLEvalCallback().state_key


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def save_climbers(*callbacks, steps=2, module=None):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(module or Climber(), *callbacks, saver, max_steps=steps)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_command_reproduces_trainings_scores_with_the_stored_statistics(command, workers):
    saved = saved_by(
        Explores(), callback(make_pendulum, policy="net", normalizer="envs", every_n_steps=3, step_counter="env_steps")
    )
    found = lines(command(Path(next(iter(saved))).parent, *PENDULUM, "--json", "--num-workers", workers))
    assert {line["checkpoint"]: line["metrics"]["avg_reward"] for line in found} == saved
    assert [line["step"] for line in found] == list(range(0, 19, 3))
    assert [episode["seed"] for episode in found[0]["episodes"]] == [SEED, SEED + 1]


def test_flags_override_what_is_stored(command):
    save_climbers(callback(env_kwargs={"length": 3}))
    (line,) = lines(command("saved/step=2.ckpt", *ECHO, "--json", "--seed", "7", "--num-episodes", "3e0"))
    assert [(episode["seed"], episode["reward"]) for episode in line["episodes"]] == [(7, 6), (8, 6), (9, 6)]
    (line,) = lines(command("saved/step=2.ckpt", *ECHO, "--json", "--env-kwargs", '{"value": 10}'))
    assert line["metrics"]["avg_reward"] == 20


def test_checkpoints_made_without_the_callback_are_scored_by_the_flags_and_their_hparams(command):
    save_climbers(module=Climber(eval_num_episodes=3))
    assert "Pass `--env`" in command("saved", *CLIMBER, status=1).err
    found = lines(command("saved", *ECHO, "--policy", "actor", "--json"))
    assert [(line["metrics"]["avg_reward"], len(line["episodes"])) for line in found] == [(1, 3), (2, 3)]


class NeedsArguments(Climber):
    def __init__(self, size):
        L.LightningModule.__init__(self)
        self.actor = Actor()


def test_arguments_that_were_not_saved_can_be_given(command):
    save_climbers(callback(policy="actor"), steps=1)
    flags = ["saved", "--module", "tests.cli.test_cli.NeedsArguments", "--env", "tests.fakes.Echo", "--json"]
    assert "`--module-kwargs`" in command(*flags, status=1).err
    assert lines(command(*flags, "--module-kwargs", '{"size": 1}'))[0]["metrics"]["avg_reward"] == 1


def test_statistics_that_the_checkpoint_lacks_are_not_made_up(command):
    save_climbers(module=Explores())
    assert "would be blank" in command("saved", *PENDULUM, "--policy", "net", "--normalizer", "envs", status=1).err


class Luck(Echo):
    """Start states matter far more than weights. Weight 10 beats 9 always, and 8 on average but not reliably."""

    built = 0

    def __init__(self):
        super().__init__()
        Luck.built += 1

    def step(self, action):
        observation, weight, *rest = super().step(action)
        seed = self.np_random_seed
        return observation, 100 * (seed % 7) + weight + (weight == 8) * (-1) ** seed * 50, *rest


def test_the_table_is_in_step_order_and_pairs_episodes_to_tell_the_best(command):
    save_climbers(steps=10)
    Luck.built = 0
    table = command(
        "saved", *CLIMBER, "--env", "tests.cli.test_cli.Luck", "--num-episodes", 14, "--plot", "out/curve.png"
    ).out
    rows = [(line[0], line[1:].split()[0]) for line in table.splitlines()[1:11]]
    assert rows == [({8: "~", 10: "*"}.get(step, " "), str(step)) for step in range(1, 11)]
    assert " to " in table
    assert Luck.built == 14 + 9  # One for each episode, and a witness for each later checkpoint.
    assert Path("out/curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "content", [b"", b"not a checkpoint", "truncated", [1, 2], {"state_dict": {"other": 1}}, {"state_dict": Path()}]
)
def test_a_damaged_file_is_reported_and_the_others_are_scored(command, content):
    save_climbers(callback())
    damaged = Path("saved/damaged.ckpt")
    if content == "truncated":
        content = Path("saved/step=1.ckpt").read_bytes()[:-200]
    damaged.write_bytes(content) if isinstance(content, bytes) else torch.save(content, damaged)
    output = command("saved", *ECHO, "--json", status=1)
    assert [line["step"] for line in lines(output)] == [1, 2]
    assert "damaged.ckpt was not scored" in output.err


def settings(checkpoint):
    return checkpoint["callbacks"][KEY]["settings"]


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (lambda c: settings(c).update(env="planted:make"), CLIMBER, "not a registered id"),
        (lambda c: settings(c).update(env="planted.make"), CLIMBER, "not a registered id"),
        (lambda c: settings(c).update(env="planted:CartPole-v1"), CLIMBER, "not a registered id"),
        (lambda c: settings(c).update(env_kwargs={"id": "planted:CartPole-v1"}), ECHO, "--trust planted:CartPole-v1"),
        (lambda c: c.update(hyper_parameters={"env_id": "planted:CartPole-v1"}), ECHO, "--trust planted:CartPole-v1"),
        (lambda c: c.update(hyper_parameters={"net": {"_target_": "planted.make"}}), ECHO, "--trust planted.make"),
        (lambda c: c.update(hyper_parameters={"_instantiator": "planted.make"}), ECHO, None),
        (lambda c: settings(c).update(policy="load_from_checkpoint"), ECHO, "not a submodule"),
        (lambda c: settings(c).update(policy="actor.apply"), ECHO, "not a submodule"),
        (lambda c: settings(c).update(policy="forward.__globals__.torch.load"), ECHO, "not a submodule"),
        (lambda c: settings(c).update(normalizer="actor.weight.numpy"), ECHO, "not a submodule"),
        (lambda c: settings(c).update(policy="actor.forward"), ECHO, None),
        (lambda c: settings(c).update(env=None, unstored=["env"]), CLIMBER, "Pass `--env`"),
        (lambda c: settings(c).update(num_episodes=10**12), ECHO, "between 1 and"),
    ],
)
def test_a_checkpoint_is_data(command, edit, flags, message):
    Path("planted.py").write_text("open('imported', 'w').close()")
    save_climbers(callback(), steps=1)
    edit(checkpoint := torch.load("saved/step=1.ckpt"))
    torch.save(checkpoint, "saved/step=1.ckpt")
    assert (message or "") in command("saved", *flags, status=int(message is not None)).err
    assert not Path("imported").exists()


class MakesEnvs(Climber):
    """Hands every string in its hparams to Gymnasium."""

    def __init__(self, **hparams):
        super().__init__()
        waiting = [hparams]
        while waiting:
            value = waiting.pop()
            if isinstance(value, str):
                with suppress(Exception):
                    gym.make(value)
            elif isinstance(value, dict | list | tuple):
                waiting += [*value, *value.values()] if isinstance(value, dict) else value


@pytest.mark.parametrize("table", ["hyper_parameters", "hparams", "module_arguments"])
@pytest.mark.parametrize("env_id", ["planted:0", "planted:", "planted:CartPole-v1", "my-folder.planted:a b"])
def test_no_hparam_gets_a_module_imported(command, table, env_id):
    Path("my-folder").mkdir()
    for path in ("planted.py", "my-folder/planted.py"):
        Path(path).write_text("open('imported', 'w').close()")
    save_climbers(callback(), steps=1)
    checkpoint = torch.load("saved/step=1.ckpt")
    ours = [{"eval_env": env_id}, {"eval.env": env_id}, {"eval": {"env": env_id}}]
    others = [{"env_id": env_id}, {"eval": {"other": env_id}}, {"envs": [({env_id: 1},)]}]
    for hparams in (*ours, *others):
        torch.save({**checkpoint, table: hparams}, "saved/step=1.ckpt")
        command("saved", "--module", "tests.cli.test_cli.MakesEnvs", *ECHO[2:], status=int(hparams in others))
        assert not Path("imported").exists()


def test_a_colon_alone_does_not_make_an_import_path(command):
    save_climbers(callback(), steps=1, module=Climber(artifact="weights:latest", device="cuda:0"))
    assert lines(command("saved", *ECHO, "--json"))[0]["metrics"]["avg_reward"] == 1


def test_a_registered_id_needs_no_flag_and_an_episode_is_filmed_by_its_seed(command):
    module = Explores()
    save_climbers(callback("Pendulum-v1", policy="net", normalizer="envs", max_episode_steps=5), steps=1, module=module)
    for seed in (SEED + 1, 7):
        command("saved", *PENDULUM[:2], "--film", seed, "--film-dir", "films")
        assert imageio_ffmpeg.count_frames_and_secs(f"films/step=1-seed={seed}.mp4")[0] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", *ECHO], "does not exist"),
        ([".", *ECHO], "no *.ckpt"),
        ([__file__, "--module", "tests.training.Climbr"], "cannot be imported"),
        ([__file__, "--module", "tests.fakes.Echo"], "must name a LightningModule"),
        ([__file__, *ECHO, "--num-episodes", "many"], "whole number"),
        ([__file__, *CLIMBER, "--env", "CartPol-v1"], "Did you mean"),
    ],
)
def test_bad_arguments_are_refused_at_once(command, arguments, message):
    assert message in command(*arguments, status=2).err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rl_eval_callback", "--help"]
    output = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "optimistic" in output.stdout
    assert "argparse" in output.stderr
    assert "torch" not in output.stderr
