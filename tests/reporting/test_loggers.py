"""Real TensorBoard logs read back, and videos in a remote log folder."""

import uuid
from pathlib import Path

import fsspec
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.fakes import SEED
from tests.rollout.test_video import filming
from tests.training import Climber, callback, fit


def logged(module, *callbacks, **options):
    logger = TensorBoardLogger("logs", **options)
    fit(module, *callbacks, max_steps=4, logger=logger)
    assert "log_hyperparams" not in vars(logger)
    return EventAccumulator(logger.log_dir, {"histograms": 0}).Reload()


def hparams_shown(events):
    """TensorBoard keeps the first that it finds for a run."""
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in found.items()}


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"step_counter": "env_steps", "every_n_steps": 6}, [0, 6, 12]), ({"every_n_steps": 2}, [0, 1, 3])],
)
def test_tensorboard_plots_against_the_step_counter_if_there_is_one(settings, steps):
    events = logged(Climber(), callback(**settings))
    assert [(each.step, each.value) for each in events.Scalars("eval/avg_reward")] == list(
        zip(steps, [0, 2, 4], strict=True)
    )
    assert [each.step for each in events.Histograms("eval/returns")] == steps


def test_tensorboard_shows_each_callbacks_settings_beside_the_modules_hparams():
    shown = hparams_shown(logged(Climber(lr=0.5), callback(), callback(prefix="hard", seed=7)))
    assert [shown[name] for name in ("lr", "eval_seed", "eval_num_episodes", "hard_seed")] == [0.5, SEED, 2, 7]
    assert yaml.safe_load(next(Path().rglob("hparams.yaml")).read_text())["hard_seed"] == 7


def test_tensorboard_shows_them_for_a_module_that_saves_no_hparams():
    module = Climber()
    module._log_hyperparams = False
    shown = hparams_shown(logged(module, callback(), callback(prefix="hard", seed=7)))
    assert (shown["eval_seed"], shown["hard_seed"]) == (SEED, 7)


def test_tensorboard_shows_them_for_a_module_that_names_its_own_hp_metrics():
    class Tuned(Climber):
        def on_train_start(self):
            self.logger.log_hyperparams(self.hparams, {"hp/score": 0})

    shown = hparams_shown(logged(Tuned(lr=0.5), callback(), default_hp_metric=False))
    assert (shown["lr"], shown["eval_seed"]) == (0.5, SEED)


@pytest.mark.parametrize("has_logger", [True, False])
def test_videos_lie_beside_remote_logs(has_logger):
    root, files = f"memory://{uuid.uuid4()}", fsspec.filesystem("memory")
    fit(Climber(), filming(), max_steps=1, default_root_dir=root, logger=has_logger and CSVLogger(root, "", "run"))
    videos = files.cat(files.ls(f"{root}{'/run' * has_logger}/videos/eval", detail=False))
    files.rm(root, recursive=True)
    assert [Path(name).name for name in videos] == [f"step={step}-seed={SEED + 1}.mp4" for step in (0, 1)]
    assert all(video[4:8] == b"ftyp" for video in videos.values())
    assert not list(Path().iterdir())
