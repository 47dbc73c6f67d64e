"""A checkpoint that a score has ranked holds the data that was scored, which is encoded only once."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback.checkpoints import restore_policy
from rl_eval_callback.checkpoints.learned.capturing import Capture
from tests.training import Climber, callback, fit


class Shifts(Climber):
    def __init__(self):
        super().__init__()
        self.shift = torch.zeros(())

    def forward(self, obs):
        return self.actor(obs) + self.shift

    def training_step(self, *arguments):
        self.shift += 10
        return super().training_step(*arguments)


def test_each_ranked_step_is_encoded_once_and_keeps_its_own_data(monkeypatch, tmp_path):
    calls, entries = [], Capture.entries
    monkeypatch.setattr(Capture, "entries", lambda *given: calls.append(None) or entries(*given))
    saver = ModelCheckpoint(tmp_path, monitor="eval/avg_reward", mode="max", save_top_k=-1)
    fit(Shifts(), callback(every_n_steps=1), saver, max_steps=2)
    assert len(calls) == 3 * 2  # The policy and the normalizer, at the steps 0, 1 and 2.
    shifts = []
    for path in saver.best_k_models:
        restore_policy(path, module := Shifts.load_from_checkpoint(path))
        shifts.append(module.shift.item())
    assert shifts == [0, 10, 20]
