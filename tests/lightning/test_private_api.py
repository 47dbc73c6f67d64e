"""A Lightning release that moves what we use is met with a clear error, before training."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from rl_eval_callback import EvalError
from tests.training import Climber, callback, fit


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (_TrainingEpochLoop, "_num_ready_batches_reached"),
        (_CheckpointConnector, "dump_checkpoint"),
        (ModelCheckpoint, "_save_topk_checkpoint"),
        (ModelCheckpoint, "_monitor_candidates"),
        (EarlyStopping, "_run_early_stopping_check"),
    ],
)
def test_a_private_name_that_has_moved_is_named_with_the_fix(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    module, monitors = Climber(), [ModelCheckpoint(monitor="eval/avg_reward"), EarlyStopping("eval/avg_reward")]
    with pytest.raises(EvalError, match=rf"Lightning \d\S+ has no `\S+\.{name}`.*Upgrade rl_eval_callback, or install"):
        fit(module, callback(), *monitors, max_steps=1)
    assert module.env_steps == 0
