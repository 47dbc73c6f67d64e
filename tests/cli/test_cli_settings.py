"""`rl-eval` honours every setting that a checkpoint stores, and follows its import paths only with trust."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_eval_callback import evaluate
from tests.commands import CLIMBER, KEY, command, json_of, plant, train, write
from tests.fakes import SEED, Echo
from tests.training import Climber, callback

HERE = "tests.cli.test_cli_settings"
TRUST_ECHO = [*CLIMBER, "--trust", "tests.fakes.Echo"]


class Placed(Echo):
    """It observes what `reset` is told, times `scale`."""

    def __init__(self, scale=1.0, folder=None):
        super().__init__()
        assert folder is None or folder == Path("assets")
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        self.value = float((self.scale * options["start"]).sum())
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"goal": {"reached": action[0] > 2}}


def start_of(index):
    return {"start": np.array(index + 1.0)}


def doubled(episode):
    return 2 * episode["reward"].sum()


def is_high(episode):
    return episode["reward"].sum() > 1


def rewards(line):
    return [episode["reward"] for episode in line["episodes"]]


def test_a_suite_needs_no_shared_env_and_flags_choose_among_its_tasks():
    train(callback(None, tasks={"one": Echo, "five": {"env": Echo, "env_kwargs": {"value": 5}, "num_episodes": 1}}))
    assert "--trust tests.fakes:Echo" in command("saved", *CLIMBER, status=1).err
    (line,) = json_of("saved", *TRUST_ECHO)
    assert (rewards(line), line["metrics"]["avg_reward"], line["metrics"]["five/avg_reward"]) == ([1, 1, 5], 3, 5)
    assert rewards(*json_of("saved", *TRUST_ECHO, "--tasks", "five", "--num-episodes", 3)) == [5, 5, 5]
    tasks = '{"new": {"env": "tests.fakes.Echo", "env_kwargs": {"value": 7}}}'
    assert rewards(*json_of("saved", *CLIMBER, "--tasks", tasks)) == [7, 7]


def test_an_env_that_no_task_would_play_is_refused():
    train(callback(None, tasks={"five": {"env": Echo, "env_kwargs": {"value": 5}}}))
    flags = ["saved", *TRUST_ECHO, "--env", "tests.cli.test_cli.Luck"]
    assert "`--tasks '{}'`" in command(*flags, status=1).err
    assert rewards(*json_of(*flags, "--tasks", "{}")) == [100 * (SEED % 7) + 1, 100 * ((SEED + 1) % 7) + 1]


def test_arrays_and_paths_come_back_as_they_were():
    options = [{"start": np.array([1, 2])}, {"start": np.array([3, 4])}]
    keywords = {"scale": np.array([1.0, 10.0]), "folder": Path("assets")}
    train(callback(Placed, reset_options=options, env_kwargs=keywords, success="goal.reached"))
    (line,) = json_of("saved", *CLIMBER, "--env", f"{HERE}.Placed")
    assert (rewards(line), line["metrics"]["success_rate"]) == ([21, 43], 1)
    assert rewards(*json_of("saved", *CLIMBER, "--trust-all", "--reset-options", '[{"start": 2}]')) == [22]


def test_functions_are_followed_only_with_trust():
    train(callback(Placed, reset_options=start_of, success=is_high, episode_metrics={"twice": doubled}))
    flags = ["saved", *CLIMBER, "--env", f"{HERE}.Placed"]
    advice = command(*flags, status=1).err.split("`")[1].split()
    assert set(advice) == {"--trust", f"{HERE}:start_of", f"{HERE}:is_high", f"{HERE}:doubled"}
    (line,) = json_of(*flags, *advice)
    assert (rewards(line), line["metrics"]["success_rate"], line["metrics"]["metrics/twice"]) == ([1, 2], 0.5, 3)


class Measures(Climber):
    def tripled(self, episode):
        return 3 * episode["reward"].sum()


def test_an_episode_metric_that_cannot_be_stored_is_left_out_and_its_siblings_are_kept():
    module = Measures()
    train(callback(episode_metrics={"lost": lambda _: 1, "kept": module.tripled}), module=module, steps=2)
    flags = ["saved", "--module", f"{HERE}.Measures", "--env", "tests.fakes.Echo"]
    assert command(*flags).err.count("'lost' is left out") == 1
    assert [line["episodes"][0]["info"] for line in json_of(*flags)] == [{"kept": 3}, {"kept": 6}]


def test_a_success_function_that_cannot_be_stored_is_asked_for():
    train(callback(success=lambda _: True))
    assert "Pass `--success`" in command("saved", *TRUST_ECHO, status=1).err
    assert json_of("saved", *TRUST_ECHO, "--success", f"{HERE}:is_high")[0]["metrics"]["success_rate"] == 0


class Stays(Climber):
    """Scores 1 in the process that built it, and 0 elsewhere."""

    def __init__(self):
        super().__init__()
        self.process = os.getpid()

    def forward(self, obs):
        return obs * (os.getpid() == self.process)


def test_a_policy_that_training_kept_from_the_workers_is_kept_from_them():
    train(callback(policy_in_workers=False), module=Stays())
    flags = ["saved", "--module", f"{HERE}.Stays", "--env", "tests.fakes.Echo", "--num-workers", 1]
    assert rewards(*json_of(*flags)) == [1, 1]


class Plans(Climber):
    """Its plan is the sum of its observations, then ten times that."""

    def forward(self, obs):
        return obs.sum(1, keepdim=True) * torch.tensor([[1.0], [10.0]]) * self.actor.weight


def test_history_and_action_chunks_are_played_as_in_training():
    train(callback(n_obs_steps=3, n_action_steps=2, keep_envs=False, env_kwargs={"length": 2}), module=Plans())
    flags = ["saved", "--module", f"{HERE}.Plans", "--env", "tests.fakes.Echo"]
    assert rewards(*json_of(*flags)) == [33, 33]
    assert rewards(*json_of(*flags, "--n-obs-steps", 2, "--n-action-steps", 1, "--keep-envs")) == [4, 4]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"tasks": {"a": {"env": "planted.make"}}}, "--trust planted.make"),
        ({"tasks": {"a": {"env": {"_target_": "planted.make"}}}}, "--trust planted.make"),
        ({"tasks": {"a": {"env_kwargs": {"id": "planted:0"}}}}, "--trust planted:0"),
        ({"tasks": {"a": {"reset_options": "planted:make"}}}, "--trust planted:make"),
        ({"tasks": {"a": {"env": "__main__:make"}}}, "Pass `--tasks`"),
        ({"reset_options": [{"id": {"__array__": ["planted:0"], "dtype": "U"}}]}, "--trust planted:0"),
        ({"success": "planted:make"}, "--trust planted:make"),
        ({"episode_metrics": {"a": "os:getcwd"}}, "--trust os:getcwd"),
        ({"episode_metrics": {"a": "load_from_checkpoint"}}, "not a submodule"),
    ],
)
def test_no_stored_setting_runs_code_without_trust(stored, message):
    imported = plant()
    train(callback())
    checkpoint = torch.load("saved/step=1.ckpt")
    checkpoint["callbacks"][KEY]["settings"] |= stored
    torch.save(checkpoint, "saved/step=1.ckpt")
    assert message in command("saved", *TRUST_ECHO, status=1).err
    assert not imported.exists()


@pytest.mark.parametrize("settings", [{"env": "planted.make"}, {"tasks": ["planted.make"]}])
def test_settings_inside_a_lone_config_fall_under_the_same_trust(settings):
    write("saved/a.ckpt", hyper_parameters={"cfg": {"eval": settings}})
    assert "--trust planted.make" in command("saved", *CLIMBER, status=1).err


def test_a_suite_is_filmed_once_for_each_task():
    tasks = {"low g": {"env_kwargs": {"g": 1.6}}, "earth": {}}
    train(callback("Pendulum-v1", tasks=tasks, max_episode_steps=2, policy="act"), module=Swings())
    command("saved", "--module", f"{HERE}.Swings", "--film", SEED + 1, "--film-dir", "films")
    names = {f"step=1-low_g-seed={SEED + 1}.mp4", f"step=1-earth-seed={SEED + 1}.mp4"}
    assert {path.name for path in Path("films").iterdir()} == names


class Swings(Climber):
    def act(self, obs):
        return obs[:, :1]


WRAPPED = {
    "_target_": "gymnasium.wrappers.TimeLimit",
    "env": {"_target_": "tests.fakes.Echo", "value": "${value}", "length": 5},
    "max_episode_steps": 2,
}


@pytest.mark.parametrize("settings", [{"env": WRAPPED}, {"tasks": {"a": WRAPPED, "b": {"env": WRAPPED}}}])
def test_a_hydra_target_is_an_env_in_training_and_from_a_checkpoint_with_trust(settings):
    from omegaconf import OmegaConf

    evaluation = callback(None)
    train(evaluation, module=Climber(cfg=OmegaConf.create({"value": 3, "eval": settings})))
    assert set(evaluation.result.returns) == {6}
    advice = command("saved", *CLIMBER, status=1).err.split("`")[1]
    assert advice == "--trust gymnasium.wrappers.TimeLimit --trust tests.fakes.Echo"
    assert set(rewards(*json_of("saved", *CLIMBER, *advice.split()))) == {6}


def test_a_target_is_given_env_kwargs_and_what_a_factory_is_offered():
    corridors = {"_target_": "tests.fakes.TensorCorridor", "lengths": [2]}
    seen = []
    result = evaluate(lambda obs: seen.append(len(obs)) or obs[:, 0].long() * 0, corridors, num_envs=3, num_episodes=3)
    assert (list(result.returns), max(seen)) == ([2, 2, 2], 3)
    echo = {"_target_": "tests.fakes.Echo", "value": 2}
    assert list(evaluate(lambda obs: obs, echo, env_kwargs={"length": 4}, num_episodes=1).returns) == [8]


def test_a_misspelt_target_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"'tests\.fakes\.Eco' cannot be imported"):
        evaluate(lambda obs: obs, {"_target_": "tests.fakes.Eco"})
