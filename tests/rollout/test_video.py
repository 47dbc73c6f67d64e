"""Which episodes are filmed, what the frames show, and that scores never depend on it."""

import errno
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from rl_eval_callback import EvalError, evaluate
from tests.fakes import SEED, Corridor, Opaque, mlp, sync, zeros
from tests.training import Climber, callback, fit


class Filmed(Corridor):
    """A frame's brightness is 10 times the step, and its size is odd."""

    def __init__(self, render_mode=None, lengths=(4, 2, 9, 3), rendered=None):
        super().__init__(lengths)
        self.render_mode, self.rendered = render_mode, set() if rendered is None else rendered

    def render(self):
        self.rendered.add(self.seeds[-1])
        return np.full((17, 33, 3), 10 * self.t % 250, np.uint8) if self.render_mode == "rgb_array" else None


def steps_shown(video):
    Path("film.mp4").write_bytes(video)
    _, *frames = imageio_ffmpeg.read_frames("film.mp4")
    return [round(np.frombuffer(frame, np.uint8).mean() / 10) for frame in frames]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_worst_the_best_and_the_median_are_replayed(workers):
    result = evaluate(zeros, Filmed, num_episodes=4, num_videos=3, num_workers=workers)
    assert [(index, steps_shown(video)) for index, video in result.videos.items()] == [
        (1, [0, 1, 2]),
        (2, list(range(10))),
        (0, [0, 1, 2, 3, 4]),
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampling_policys_worst_episode_is_replayed_with_its_own_noise(workers):
    class EndsOnALargeAction(Filmed):
        action_space = gym.spaces.Box(0, 1, (1,))

        def step(self, action):
            observation, _, _, _, info = super().step(action)
            return observation, -1.0, bool(action[0] > 0.7), self.t >= 24, info

    make = partial(EndsOnALargeAction, lengths=(24,))
    result = evaluate(
        lambda obs: torch.rand(len(obs), 1),
        make,
        deterministic=False,
        num_episodes=8,
        num_videos=1,
        num_workers=workers,
    )
    ((index, video),) = result.videos.items()
    assert index == result.returns.argmin() != 0
    assert steps_shown(video) == list(range(result.lengths.max() + 1))


def test_only_filmed_episodes_are_rendered():
    rendered = set()
    evaluate(zeros, lambda render_mode: Filmed(render_mode, rendered=rendered), num_episodes=4, num_videos=1)
    assert rendered == {SEED + 1}


def test_an_env_that_cannot_replay_one_episode_is_filmed_as_it_plays():
    result = evaluate(zeros, Opaque(sync(lambda: Filmed("rgb_array"))), num_episodes=4, num_videos=2)
    assert {index: steps_shown(video) for index, video in result.videos.items()} == {0: [0, 1, 2, 3], 1: [0, 1]}


def test_a_long_episode_is_filmed_to_its_end_in_a_bounded_number_of_frames():
    (video,) = evaluate(zeros, Filmed, env_kwargs={"lengths": (5007,)}, num_episodes=1, num_videos=1).videos.values()
    shown = steps_shown(video)
    assert (250 < len(shown) <= 301, shown[-1]) == (True, 7)


def test_a_film_of_repeated_actions_runs_in_real_time():
    class Repeats(gym.Wrapper):
        def step(self, action):
            return [self.env.step(action) for _ in range(4)][-1]

    def make(render_mode):
        env = Filmed(render_mode, lengths=(40,))
        env.metadata = {"render_fps": 20}
        return Repeats(gym.wrappers.RecordEpisodeStatistics(env))

    Path("film.mp4").write_bytes(evaluate(zeros, make, num_episodes=1, num_videos=1).videos[0])
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4") == (11, pytest.approx(2.1, abs=0.11))


def test_filming_cartpole_changes_no_score():
    policy = mlp(4, 2)
    plain, filmed = (evaluate(policy, "CartPole-v1", num_episodes=3, num_videos=count) for count in (0, 1))
    assert filmed.episodes == plain.episodes
    assert [len(steps_shown(video)) for video in filmed.videos.values()] == [plain.lengths.min() + 1]


def test_a_missing_renderer_is_reported_before_training():
    module = Climber()
    with pytest.raises(EvalError, match=r"cannot render frames.*`render_mode`"):
        fit(module, callback(lambda: Filmed(), policy=lambda _: zeros, num_videos=1), max_steps=1)
    assert module.env_steps == 0


def filming():
    return callback(Filmed, policy=lambda _: zeros, num_videos=1)


def test_without_wandb_videos_go_into_the_log_folder():
    logger = fit(Climber(), filming(), max_steps=1, logger=CSVLogger("csv")).logger
    names = sorted(path.name for path in Path(logger.log_dir, "videos/eval").iterdir())
    assert names == [f"step={step}-seed={SEED + 1}.mp4" for step in (0, 1)]


@pytest.mark.parametrize("fault", ["encoder", "disk"])
def test_the_scores_are_logged_when_filming_fails_and_no_file_is_left(fault, monkeypatch, tmp_path):
    def fill_up(files, path, data):
        Path(path).touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if fault == "encoder":
        monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "false")
    else:
        monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", fill_up)
    with pytest.warns(UserWarning, match="the scores stand"):
        assert fit(Climber(), filming(), max_steps=1).logger.scores() == [(0, 3), (1, 3)]
    assert not [*tmp_path.rglob("*.mp4"), *tmp_path.glob("rl-eval-*")]


def test_a_failure_is_filmed_first_although_a_quick_success_has_the_lowest_return():
    def make(render_mode):
        env = Filmed(render_mode, lengths=(4, 2, 9, 3, 7))
        env.info = lambda step, length: {"is_success": step == length < 7}
        return env

    result = evaluate(zeros, make, num_episodes=5, num_videos=4)
    filmed = [(result.episodes[position].success, result.episodes[position].reward) for position in result.videos]
    assert filmed == [(False, 7), (True, 4), (True, 2), (False, 9)]
