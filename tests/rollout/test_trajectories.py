"""A trajectory holds the steps that a plain loop sees."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_eval_callback import evaluate
from rl_eval_callback.rollout.tracks import Tracks
from tests.commands import KEY, command, json_of, train
from tests.fakes import MODES, Corridor, Spaces, TensorCorridor, records, sync, zeros
from tests.forked import run_forked
from tests.rollout.steps import Walk, by_parity, plain_steps, records_of, ways, whole_vector
from tests.training import Climber, callback, fit

KEYS = ("observation", "action", "reward", "next_observation", "terminated")
ALL_THREE = {"num_episodes": 10, "epsilon": 0.3, "stop_on_success": True, "trajectories": True}


def as_lists(trajectories):
    return [[each[key].tolist() for key in KEYS] for each in trajectories]


def plain_lists(episodes):
    return [[np.array(column).tolist() for column in zip(*steps, strict=True)] for steps in episodes]


@pytest.mark.filterwarnings("error:The env may reset")
@pytest.mark.parametrize("way", ways())
def test_the_steps_are_the_plain_loops_wherever_they_are_played(way):
    env, settings = ways()[way]
    result = evaluate(by_parity, env, **ALL_THREE, **settings)
    assert as_lists(result.trajectories) == plain_lists(plain_steps(Walk, by_parity, 10, 0.3, True))
    for each in result.trajectories:
        assert set(each.keys()) == {*KEYS, "truncated", "info", "success", "t"}
        assert each["info", "t"].tolist() == list(range(1, len(each) + 1))


class Wears(Walk):
    """It pays less for each step that it has ever taken."""

    worn = 0

    def step(self, action):
        self.worn += 1
        observation, reward, *rest = super().step(action)
        return observation, reward - self.worn, *rest


def test_an_env_that_wears_is_found_out_and_each_episode_is_kept_once():
    result = evaluate(by_parity, Wears, num_envs=2, **ALL_THREE)
    assert as_lists(result.trajectories) == plain_lists(plain_steps(Wears, by_parity, 10, 0.3, True))


def test_one_episode_by_hand():
    env = partial(Corridor, (3,), lambda step, _: {"cost": 0.5} if step == 2 else {})
    (trajectory,) = evaluate(zeros, env, num_episodes=1, trajectories=True).trajectories
    assert {key: each.tolist() for key, each in trajectory.items(True, True)} == {
        "observation": [[0, 3], [1, 3], [2, 3]],
        "next_observation": [[1, 3], [2, 3], [3, 3]],
        "action": [0, 0, 0],
        "reward": [1, 1, 1],
        "terminated": [False, False, True],
        "truncated": [False, False, False],
        ("info", "cost"): [0, 0.5, 0],
        "cost": [0, 0.5, 0],
    }
    trajectory["observation"].zero_()
    assert trajectory["next_observation"].all()


def test_an_episode_that_the_env_did_not_terminate_is_truncated():
    def make():
        return gym.wrappers.TimeLimit(Corridor((2, 9, 8, 1), lambda step, length: {"success": length in (1, 8)}), 3)

    result = evaluate(zeros, make, num_episodes=4, stop_on_success=True, trajectories=True)
    assert [each["terminated"].tolist() for each in result.trajectories] == [[0, 1], [0, 0, 0], [0], [1]]
    assert [each["truncated"].tolist() for each in result.trajectories] == [[0, 0], [0, 0, 1], [1], [0]]


def test_a_capped_row_keeps_its_own_last_step_while_another_row_is_reset():
    settings = {"num_episodes": 2, "num_envs": 2, "max_episode_steps": 5, "trajectories": True}
    result = evaluate(zeros, whole_vector(Walk, MODES[1]), **settings)
    last = [(each["t"][-1], each["next_observation"][-1, 0]) for each in result.trajectories]
    assert ([each.ended for each in result.episodes], last) == (["terminated", "capped"], [(5, 5), (5, 5)])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_suites_trajectories_are_in_the_order_of_its_episodes(workers):
    tasks = {"a": partial(Corridor, (2, 3)), "b": partial(Corridor, (5, 4)), "c": Walk}
    result = evaluate(zeros, tasks=tasks, num_episodes=2, num_workers=workers, trajectories=True)
    assert [each["next_observation"][-1, 0] for each in result.trajectories] == [2, 3, 5, 4, 5, 6]


def test_images_and_nested_observations_are_kept_and_metrics_get_the_same():
    space = spaces.Dict(image=spaces.Box(0, 255, (96, 96, 3), np.uint8), pair=spaces.Tuple([spaces.Discrete(3)] * 2))
    metrics = {"light": lambda episode: episode["observation", "image"].sum()}
    make, policy = partial(Spaces, None, space), lambda each: zeros(each["image"])
    result = evaluate(policy, make, num_episodes=2, episode_metrics=metrics, trajectories=True)
    for episode, trajectory in zip(result.episodes, result.trajectories, strict=True):
        first, _ = make().reset(seed=episode.seed)
        assert np.array_equal(trajectory["next_observation", "image"], [first["image"]] * 3)
        assert trajectory["next_observation", "pair", "1"].tolist() == [first["pair"][1]] * 3
        assert episode.info["light"] == 3 * first["image"].sum()


@pytest.mark.parametrize("mode", MODES)
def test_a_tuple_of_numbers_keeps_its_parts_to_the_last_observation(mode):
    def policy(observations):
        return (observations[0] < 17).long()

    envs = "Blackjack-v1", whole_vector(partial(gym.make, "Blackjack-v1"), mode)
    singles, vector = (evaluate(policy, env, num_episodes=8, trajectories=True).trajectories for env in envs)
    for one, other in zip(singles, vector, strict=True):
        assert (one == other).all()
        assert one["next_observation", "1"].tolist() == one["observation", "1"].tolist()  # The dealer's card.


def test_an_env_that_hides_its_last_observation_gets_a_note_and_never_the_next_episodes_first():
    with pytest.warns(UserWarning, match="does not give the last observation"):
        result = evaluate(zeros, TensorCorridor(2, (2, 3)), num_episodes=2, trajectories=True)
    assert [each["next_observation"][:, 0].tolist() for each in result.trajectories] == [[1, 1], [1, 2, 2]]


def test_keeping_them_changes_no_score_of_a_wrapper_that_adds_noise():
    def make():
        return gym.wrappers.vector.TransformObservation(sync(Walk, 3), lambda each: each + torch.rand(3, 2).numpy() * 3)

    kept, plain = (evaluate(by_parity, make, num_episodes=6, trajectories=each) for each in (True, False))
    assert records(kept) == records(plain)


def test_nothing_is_recorded_when_it_is_off(monkeypatch):
    monkeypatch.setattr(Tracks, "__init__", lambda *_: pytest.fail("the steps were recorded"))
    assert evaluate(zeros, Walk, epsilon=0.5, stop_on_success=True).trajectories == ()


class Walker(Climber):
    def forward(self, observations):
        return by_parity(observations)

    def on_rl_eval_end(self, result):
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(as_lists(result.trajectories)))


HPARAMS = {f"eval_{name}": str(value) for name, value in ALL_THREE.items()}
WALK = ["--module", f"{__name__}.Walker", "--env", "tests.rollout.steps:Walk"]


def scored(*arguments):
    return [(each["reward"], each["length"]) for each in json_of(*arguments, *WALK)[0]["episodes"]]


def test_the_settings_are_read_from_hparams_and_stored_but_the_steps_are_not():
    train(evaluation := callback(Walk, num_episodes=None), module=Walker(**HPARAMS))
    expected = plain_steps(Walk, by_parity, 10, 0.3, True)
    assert as_lists(evaluation.result.trajectories) == plain_lists(expected)
    state = torch.load("saved/step=1.ckpt", weights_only=True)["callbacks"][KEY]
    assert ALL_THREE.items() <= state["settings"].items()
    assert "next_observation" not in repr(state)
    assert scored("saved") == records_of(expected)
    assert scored("saved", "--epsilon", "0", "--no-stop-on-success") == records_of(plain_steps(Walk, by_parity, 10))
    assert "such as 0.05 for 5%" in command("saved", *WALK, "--epsilon", "5%", status=2).err


def test_a_checkpoint_from_before_these_settings_is_played_without_them():
    train(callback(Walk, **ALL_THREE), module=Walker())
    checkpoint = torch.load("saved/step=1.ckpt", weights_only=True)
    for name in ("epsilon", "stop_on_success", "trajectories"):
        del checkpoint["callbacks"][KEY]["settings"][name]
    torch.save(checkpoint, "saved/step=1.ckpt")
    assert scored("saved") == records_of(plain_steps(Walk, by_parity, 10))


def test_under_ddp_each_rank_gets_the_plain_loops_steps():
    run_forked(f"""
        from {__name__} import ALL_THREE, Walk, Walker, callback, fit
        if __name__ == "__main__":
            fit(Walker(), callback(Walk, **ALL_THREE), strategy="ddp", devices=2, max_steps=1)
    """)
    expected = plain_lists(plain_steps(Walk, by_parity, 10, 0.3, True))
    assert [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)] == [expected, expected]


def test_in_the_background_they_are_the_same():
    fit(Walker(), evaluation := callback(Walk, background=True, **ALL_THREE), max_steps=1)
    assert as_lists(evaluation.result.trajectories) == plain_lists(plain_steps(Walk, by_parity, 10, 0.3, True))
