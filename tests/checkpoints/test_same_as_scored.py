"""A rebuilt policy is held to the answers that it gave when it was scored, and its env to its first steps."""

import logging
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.distributions import Categorical, Normal

from rl_eval_callback import Actor, EvalError, load_normalizer
from tests.checkpoints.doors import DOORS, Tested, ranked, through
from tests.checkpoints.test_learned_data import Scales
from tests.commands import KEY, command
from tests.fakes import Spaces, mlp
from tests.forked import run_forked
from tests.training import callback, fit

PENDULUM = {"env": "Pendulum-v1", "max_episode_steps": 30, "num_episodes": 4}
CARTPOLE = {"env": "CartPole-v1", "max_episode_steps": 30, "num_episodes": 4}
EACH_DOOR = pytest.mark.parametrize("door", DOORS)

pytestmark = pytest.mark.filterwarnings("error:.*same_as_scored")


def sample_in(path):
    return torch.load(path, weights_only=True)["callbacks"][KEY]["sample"]


def flags_for(cls):
    return "--module", f"{__name__}.{cls.__name__}"


class Walks(Actor):
    def __init__(self, net):
        self.net = net

    def reset(self):
        self.total = 0

    def act(self, step):
        self.total = self.total + self.net(step.observation)
        return self.total / (step.time[:, None] + 1)


class Networks(Tested):
    """Each method is a policy. `scale` is not saved as an hparam."""

    def __init__(self, scale=2.0):
        super().__init__()
        self.scale, self.walks = scale, Walks(mlp(3, 1, width=32))
        self.net, self.logits, self.gru = self.walks.net, mlp(4, 2, width=32), nn.GRUCell(3, 1)

    def training_step(self, batch, batch_idx):
        return 0.01 * sum(each.sum() for each in self.parameters()) * (not self.is_done)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def forward(self, obs):
        return self.scale * self.net(obs).tanh()

    def scores(self, obs):
        return self.logits(obs)

    def in_numpy(self, obs):
        return (np.asarray(obs) @ np.array([0, 0, 1, self.scale - 2]) > 0).astype(int)

    def one_at_a_time(self, obs):
        return self(obs[None])[0]

    def gaussian(self, obs):
        return Normal(self(obs), 1.0)

    def categorical(self, obs):
        return Categorical(logits=self.logits(obs))

    def denoiser(self, obs):
        return (torch.randn_like(obs[:, :1]) + torch.rand_like(obs[:, :1]) + self(obs)).clamp(-2, 2)

    def recurrent(self, obs, state=None):
        state = self.gru(obs, state)
        return state, state

    def planner(self, obs):
        return self(obs)


POLICIES = {
    "forward": PENDULUM,
    "scores": CARTPOLE,
    "in_numpy": CARTPOLE,
    "one_at_a_time": PENDULUM | {"batched": False},
    "gaussian": PENDULUM | {"deterministic": False},
    "categorical": CARTPOLE | {"deterministic": False},
    "denoiser": PENDULUM | {"deterministic": False},
    "recurrent": PENDULUM,
    "walks": PENDULUM,
    "planner": PENDULUM | {"n_obs_steps": 2, "n_action_steps": 2},
}


def changed_weights(path, change):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["state_dict"] = {name: change(each) for name, each in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "changed.ckpt")
    return "changed.ckpt"


@pytest.mark.parametrize("policy", POLICIES)
def test_rounding_is_accepted_and_other_weights_are_not(policy):
    settings = {**POLICIES[policy], "policy": policy, "clip_actions": True}
    path, score = ranked(Networks(), **settings)
    assert sample_in(path) is not None
    assert through("validate", Networks, path, **settings) == score
    for _ in range(3):  # TF32 rounds each factor to within 5e-4.
        rounded = changed_weights(path, lambda each: each * (1 + 1e-3 * (torch.rand_like(each) - 0.5)))
        through("restore_policy", Networks, rounded, **settings)
    if policy != "in_numpy":
        with pytest.raises(EvalError, match="stored observations otherwise"):
            through("restore_policy", Networks, changed_weights(path, lambda each: each * 1.3), **settings)


@pytest.mark.parametrize("policy", ["forward", "scores", "gaussian", "denoiser", "recurrent"])
def test_weights_that_were_trained_in_bfloat16_are_accepted_in_float32(policy):
    settings = {**POLICIES[policy], "policy": policy, "clip_actions": True}
    path, _ = ranked(Networks(), options={"precision": "bf16-true"}, **settings)
    assert sample_in(path) is not None
    assert "same_as_scored" not in command(path, *flags_for(Networks)).err


def test_another_thread_count_is_accepted():
    path, score = ranked(Networks(), **PENDULUM)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert through("command", Networks, path, **PENDULUM) == score
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "settings", [{}, {"during_validation": True}, {"background": True}, {"num_workers": 2}], ids=str
)
def test_each_checkpoint_of_averaged_weights_is_accepted(settings):
    class Late(WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return step_idx is not None and step_idx >= 2

    every = {} if "during_validation" in settings else {"every_n_steps": 1}
    savers = [
        ModelCheckpoint("saved", "ranked-{step}", monitor="eval/avg_reward", mode="max", save_top_k=-1),
        ModelCheckpoint("saved", "each-{step}", every_n_train_steps=1, save_top_k=-1),
    ]
    evaluation = callback(**PENDULUM, **settings, **every)
    fit(Networks(), Late(), evaluation, *savers, max_steps=4, val_check_interval=1)
    assert all(sample_in(path) is not None for path in savers[0].best_k_models)
    assert "same_as_scored" not in command("saved", *flags_for(Networks)).err
    fit(Networks(), Late(), callback(**PENDULUM), ckpt_path="saved/each-step=4.ckpt", max_steps=5)


def train_on_two_ranks():
    ranked(Scales("tuple of arrays"), options={"strategy": "ddp", "devices": 2})
    fit(Scales("tuple of arrays"), callback(), ckpt_path="ranked/step=2.ckpt", max_steps=3, strategy="ddp", devices=2)


def test_a_checkpoint_of_two_ranks_is_accepted():
    told = run_forked(f"from {__name__} import train_on_two_ranks\ntrain_on_two_ranks()").stderr
    assert "same_as_scored" not in told
    assert sample_in("ranked/step=2.ckpt") is not None
    assert through("command", Scales, "ranked/step=2.ckpt") == 2.125


@EACH_DOOR
@pytest.mark.parametrize("policy", ["forward", "in_numpy"])
def test_a_dropped_argument_is_refused(door, policy):
    settings = {**POLICIES[policy], "policy": policy}
    path, _ = ranked(Networks(scale=1.8), **settings)
    with pytest.raises(EvalError, match=r"lacks a constructor argument[\s\S]*same_as_scored"):
        through(door, Networks, path, **settings)


def test_the_argument_that_the_refusal_asks_for_gives_the_ranked_score():
    path, score = ranked(Networks(scale=1.8), **PENDULUM)
    assert through("command", Networks, path, "--module-kwargs", '{"scale": 1.8}', **PENDULUM) == score


@EACH_DOOR
@pytest.mark.parametrize(
    ("policy", "edit"),
    [
        ("forward", lambda self, obs: self.net(obs).clamp(-2, 2)),
        ("scores", lambda self, obs: self.logits(obs).argmin(1)),
    ],
)
def test_edited_code_is_refused(door, policy, edit, monkeypatch):
    settings = {**POLICIES[policy], "policy": policy}
    path, _ = ranked(Networks(), **settings)
    monkeypatch.setattr(Networks, policy, edit)
    with pytest.raises(EvalError, match=r"Its code or its weights have changed[\s\S]*same_as_scored"):
        through(door, Networks, path, **settings)


def test_the_check_can_be_skipped_and_a_flag_for_another_policy_turns_it_off():
    path, score = ranked(Networks(scale=1.8), **PENDULUM)
    assert through("command", Networks, path, "--skip-checks", "same_as_scored", **PENDULUM) != score
    assert through("validate", Networks, path, skip_checks=["same_as_scored"], **PENDULUM) != score
    assert "same_as_scored" not in command(path, *flags_for(Networks), "--policy", "recurrent").err


def test_a_flag_that_changes_only_the_episodes_leaves_it_on():
    path, _ = ranked(Networks(scale=1.8), **PENDULUM, policy="forward")
    flags = ["--seed", 1, "--num-episodes", 9, "--policy", "forward", "--env-kwargs", '{"g": 1}']
    assert "same_as_scored" in command(path, *flags_for(Networks), *flags, status=1).err


class Huge(Tested):
    def __init__(self):
        super().__init__()
        self.table = np.zeros(2**24 + 1, np.float32)

    def learn(self):
        self.table[5] = 3

    def forward(self, obs):
        return obs * float(self.table[5])


class SavesItsTable(Huge):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["table"] = torch.from_numpy(self.table)

    def on_load_checkpoint(self, checkpoint):
        self.table = checkpoint["table"].numpy()


def test_state_over_the_limit_is_refused_at_every_door_until_the_module_saves_it():
    path, _ = ranked(Huge())
    assert Path(path).stat().st_size < 50_000
    for door in DOORS:
        with pytest.raises(EvalError, match=r"`module\.table`, which is over the 64 MiB"):
            through(door, Huge, path)
    path, score = ranked(SavesItsTable())
    assert through("command", SavesItsTable, path) == score == 3


def test_state_over_the_limit_is_refused_also_where_there_is_no_sample():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(Huge(), callback("tests.fakes:Echo"), saver, max_steps=2)
    assert sample_in("step=1.ckpt") is None
    with pytest.raises(EvalError, match="over the 64 MiB"):
        through("command", Huge, "step=1.ckpt")


def test_weights_that_have_moved_since_their_score_are_saved_without_its_sample():
    trainer = fit(module := Networks(), callback(**PENDULUM), max_steps=2)
    trainer.save_checkpoint("scored.ckpt")
    module.net[0].weight.data += 1
    trainer.save_checkpoint("moved.ckpt")
    assert (sample_in("scored.ckpt") is None, sample_in("moved.ckpt") is None) == (False, True)


def cameras():
    camera = gym.spaces.Box(0, 1, (3, 224, 224), np.float32)
    actions = gym.spaces.Dict(arm=gym.spaces.Box(-9, 9, (1,)), grip=gym.spaces.MultiDiscrete([2]))
    return Spaces(actions, gym.spaces.Dict(top=camera, wrist=camera))


class Sees(Tested):
    def forward(self, obs):
        brightness = (obs["top"] + obs["wrist"]).mean((1, 2, 3))[:, None]
        return {"arm": brightness, "grip": (brightness > 1).long()}


def test_the_sample_of_two_cameras_is_small():
    path, score = ranked(Sees(), env=f"{__name__}:cameras")
    assert 1_000_000 < Path(path).stat().st_size < 2_000_000
    assert through("command", Sees, path, env=f"{__name__}:cameras") == score


@pytest.mark.parametrize("door", ["command", "validate"])
def test_an_env_that_has_changed_is_pointed_out_and_scored(door, monkeypatch):
    path, score = ranked(Networks(), **PENDULUM)
    step = gym.envs.classic_control.PendulumEnv.step
    monkeypatch.setattr("gymnasium.envs.classic_control.PendulumEnv.step", lambda self, push: step(self, push / 4))
    with pytest.warns(UserWarning, match="The env is not as it was"):
        assert through(door, Networks, path, **PENDULUM) != score


def test_an_env_that_is_another_on_purpose_is_not_and_nothing_of_its_attributes_is_stored():
    path, score = ranked(Networks(), **PENDULUM)
    assert through("command", Networks, path, "--env-kwargs", '{"g": 1}', **PENDULUM) != score
    assert through("validate", Networks, path, env_kwargs={"g": 1}, **PENDULUM) != score
    opening = torch.load(path)["callbacks"][KEY]["opening"]
    assert (opening.pop("start"), np.hstack(list(map(np.ravel, opening.values()))).size) == ((None, 10**6, 1), 16 * 4)


@pytest.mark.parametrize("env", ["gymnasium.envs:Pendulum-v1", "Pendulum-v1"])
@pytest.mark.parametrize("stored", ["gymnasium.envs:Pendulum-v1", "Pendulum-v1"])
def test_a_flag_that_names_the_stored_env_keeps_its_arguments(stored, env):
    path, score = ranked(Networks(), **PENDULUM | {"env": stored}, env_kwargs={"g": 1.6})
    assert through("command", Networks, path, "--env", env) == score


def damaged(path):
    with zipfile.ZipFile(path) as archive:
        part = archive.read(
            max((each for each in archive.infolist() if "/data/" in each.filename), key=lambda each: each.file_size)
        )
    Path(path).write_bytes(Path(path).read_bytes().replace(part, part[::-1]))
    return path


def test_a_damaged_file_is_refused_at_every_door():
    path = damaged(ranked(Networks(), skip_checks="same_as_scored", **PENDULUM)[0])
    for door in DOORS:
        with pytest.raises(EvalError, match="damaged: the checksum"):
            through(door, Networks, path, **PENDULUM)
    assert "damaged" in command(path, *flags_for(Networks), "--trust-all", status=1).err
    with pytest.raises(EvalError, match="damaged"):
        load_normalizer(path)


def test_a_file_that_was_written_without_checksums_is_not_damaged():
    path, score = ranked(Networks(), **PENDULUM)
    torch.serialization.set_crc32_options(False)
    try:
        path = changed_weights(path, lambda each: each)
    finally:
        torch.serialization.set_crc32_options(True)
    assert through("command", Networks, path, **PENDULUM) == score


def acting(module):
    return lambda obs: module(obs) / 2


def halving(module):
    return lambda obs: obs / 2


def told_at_the_start(caplog, **settings):
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addHandler(caplog.handler)
    try:
        fit(Networks(), callback(**{**PENDULUM, **settings}), max_steps=1)
    finally:
        logging.getLogger("lightning.pytorch.utilities.rank_zero").removeHandler(caplog.handler)
    return next((each for each in caplog.messages if "cannot name" in each), "")


def test_a_fit_says_which_settings_a_checkpoint_cannot_name(caplog):
    assert not told_at_the_start(caplog, policy=acting, step_counter=lambda module: module.global_step)
    settings = {"policy": lambda module: module.net, "episode_metrics": {"top": lambda episode: 1}}
    assert told_at_the_start(caplog, **settings).splitlines()[1:] == [
        "  policy: write a method of the module, given by its name",
        "  episode_metrics: write for each, a method of the module, given by its name",
    ]


def test_the_flags_take_a_function_of_the_module_in_place_of_a_lambda():
    path, score = ranked(
        Networks(), policy=lambda each: acting(each), normalizer=lambda each: halving(each), **PENDULUM
    )
    assert "package.module:function" in command(path, *flags_for(Networks), status=1).err
    flags = ["--policy", f"{__name__}:acting", "--normalizer", f"{__name__}:halving"]
    assert through("command", Networks, path, *flags, **PENDULUM) == score
    with pytest.raises(EvalError, match=r"cannot be found again here\. Use `trainer\.validate"):
        through("restore_policy", Networks, path)


def test_a_function_that_the_checkpoint_names_needs_trust():
    path, score = ranked(Networks(), policy=acting, **PENDULUM)
    assert f"--trust {__name__}:acting" in command(path, *flags_for(Networks), status=1).err
    assert through("command", Networks, path, "--trust", f"{__name__}:acting", **PENDULUM) == score
