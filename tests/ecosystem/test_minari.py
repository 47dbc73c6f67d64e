"""The real Minari opens what `--save-episodes` writes, and its actions replay to the same returns."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.commands import command, json_of, train
from tests.fakes import MODES, SEED, Spaces, TensorCorridor, zeros
from tests.rollout.steps import Walk, by_parity, whole_vector
from tests.training import Climber, callback

AGENT = ["--module", f"{__name__}.Agent", "--trust-all", "--save-episodes", "datasets"]
NESTED_ACTIONS = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
NESTED_OBSERVATIONS = spaces.Dict(
    image=spaces.Box(0, 255, (48, 48, 3), np.uint8), pair=spaces.Tuple([spaces.Discrete(3)] * 2)
)


class Agent(Climber):
    def balance(self, observations):
        """Only the weights of step 2 push towards the side that the pole falls to."""
        return ((observations[:, 2] + observations[:, 3]) * (1 if self.actor.weight == 2 else -1) > 0).long()

    def swing(self, observations):
        return observations[:, 2:].tanh()

    def walk(self, observations):
        return by_parity(observations)

    def both(self, observations):
        return zeros(observations["image"]), torch.zeros(len(observations["image"]), 2)


def nested():
    return Spaces(NESTED_ACTIONS, NESTED_OBSERVATIONS)


def vector(num_envs):
    return whole_vector(Walk, MODES[1])(num_envs)


@pytest.fixture(autouse=True)
def _datasets(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")


def replayed(dataset, env):
    """Each episode's return, where each step must be the stored one."""
    returns = []
    for episode, own in zip(dataset, dataset.storage.get_episode_metadata(dataset.episode_indices), strict=True):
        first, _ = env.reset(seed=own["seed"], options=own.get("options"))
        observations, rewards, terminations, *_ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(episode.observations, [first, *observations])
        assert (episode.rewards.tolist(), episode.terminations.tolist()) == (list(rewards), list(terminations))
        assert episode.terminations[-1] != episode.truncations[-1]
        returns.append(sum(rewards))
    return returns


def returns_of(line):
    return [episode["reward"] for episode in line["episodes"]]


def test_each_runs_best_checkpoint_replays_on_the_recovered_env():
    for seed in range(2):
        evaluation = callback("CartPole-v1", policy="balance", seed=10 * seed, epsilon=0.2, max_episode_steps=60)
        train(evaluation, module=Agent(), steps=3, folder=f"runs/ppo/seed{seed}")
    best = [line for line in json_of("runs/ppo", *AGENT) if line.get("verdict") == "best"]
    assert [line["step"] for line in best] == [2, 2]
    assert sorted(minari.list_local_datasets()) == ["ppo-seed0-v0", "ppo-seed1-v0"]
    for seed, line in enumerate(best):
        dataset = minari.load_dataset(f"ppo-seed{seed}-v0")
        assert replayed(dataset, dataset.recover_environment()) == returns_of(line)


def test_each_task_has_a_dataset_with_its_own_env_and_reset_options():
    tasks = {"the moon": {"env_kwargs": {"g": 1.6}}, "earth": {"reset_options": [{"x_init": 0.1}, {"x_init": 2.0}]}}
    train(callback("Pendulum-v1", policy="swing", tasks=tasks), module=Agent())
    (line,) = json_of("saved", *AGENT, "--num-workers", 1)
    datasets = map(minari.load_dataset, ["saved-the-moon-v0", "saved-earth-v0"])
    returns = [each for dataset in datasets for each in replayed(dataset, dataset.recover_environment())]
    assert returns == pytest.approx(returns_of(line), rel=1e-12)


@pytest.mark.parametrize("env", [Walk, vector])
def test_a_factorys_episodes_end_at_their_success_and_have_their_infos(env):
    train(callback(env, policy="walk", num_episodes=4, stop_on_success=True), module=Agent())
    (line,) = json_of("saved", *AGENT)
    dataset = minari.load_dataset("saved-v0")
    assert (replayed(dataset, Walk()), dataset.action_space) == (returns_of(line), spaces.Discrete(5))
    assert dataset[2].infos["success"].tolist() == [False, False, True]


def test_nested_spaces_and_images_come_back_as_they_were():
    train(callback(nested, policy="both", epsilon=1), module=Agent())
    command("saved", *AGENT)
    dataset, (first, _) = minari.load_dataset("saved-v0"), nested().reset(seed=SEED)
    assert (dataset.observation_space, dataset.action_space) == (NESTED_OBSERVATIONS, NESTED_ACTIONS)
    assert np.array_equal(dataset[0].observations["image"], [first["image"]] * 4)
    assert [each.tolist() for each in dataset[0].observations["pair"]] == [[each] * 4 for each in first["pair"]]
    assert [action in NESTED_ACTIONS for action in zip(*dataset[0].actions, strict=True)] == [True] * 3


@pytest.mark.filterwarnings("ignore:The env may reset")
def test_an_env_without_an_observation_space_gets_one_that_holds_its_values():
    train(callback(TensorCorridor, policy="walk"), module=Agent())
    command("saved", *AGENT)
    dataset = minari.load_dataset("saved-v0")
    assert (dataset.observation_space, dataset.total_steps) == (spaces.Box(-np.inf, np.inf, (2,)), 6)


def wrapped():
    return gym.wrappers.TransformAction(gym.make("CartPole-v1"), partial(int), None)


def test_an_env_whose_spec_holds_a_function_is_saved_without_it():
    train(callback(wrapped, policy="balance"), module=Agent())
    (line,) = json_of("saved", *AGENT)
    dataset = minari.load_dataset("saved-v0")
    assert (dataset.env_spec, replayed(dataset, wrapped())) == (None, returns_of(line))


def test_a_dataset_is_never_written_over():
    train(callback(Walk, policy="walk"), module=Agent())
    command("saved", *AGENT)
    assert "Saved datasets/saved-v1" in command("saved", *AGENT, "--num-episodes", 5).err
    assert [minari.load_dataset(f"saved-v{version}").total_episodes for version in range(2)] == [2, 5]


def test_a_file_in_the_way_is_refused_before_anything_is_scored():
    train(callback(Walk, policy="walk"), module=Agent())
    Path("datasets").write_text("mine")
    output = command("saved", *AGENT, status=2)
    assert ("datasets is a file" in output.err, output.out, Path("datasets").read_text()) == (True, "", "mine")


def test_a_dataset_that_cannot_be_finished_is_removed_and_the_scores_stand(monkeypatch):
    def fill_up(*_):
        raise OSError(28, "No space left on device")

    train(callback(Walk, policy="walk"), module=Agent())
    monkeypatch.setattr("minari.dataset._storages.hdf5_storage.HDF5Storage.update_episodes", fill_up)
    output = command("saved", *AGENT, status=1)
    assert ("No space left" in output.err, "step=1" in output.out, [*Path("datasets").iterdir()]) == (True, True, [])
