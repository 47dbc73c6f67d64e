"""Whenever we end a fit, training's state is saved first, and never over a better one."""

from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, WeightAveraging

from rl_eval_callback import EvalError, RLEvalCallback
from rl_eval_callback.lightning import rescue
from rl_eval_callback.lightning.schedule import Schedule
from tests.fakes import Echo
from tests.forked import run_forked
from tests.processes import PATIENCE_S
from tests.stored_normalizers import pendulum
from tests.training import Climber, Climbs, Validated, callback, diagonal, fit, trainer_with, weight_in

BEST = {"monitor": "eval/avg_reward", "mode": "max"}


class Outage(Echo):
    """It is down for all weights from `start` on."""

    def __init__(self, start=3):
        super().__init__()
        self.start = start

    def step(self, action):
        if action[0] >= self.start:
            raise ConnectionError("the simulator is away")
        return super().step(action)


def failing(env=Outage, **settings):
    """On a `Climber`, the third failure is that of step 8."""
    return callback(env, **{"every_n_steps": 2} | settings)


def stopped(module, *callbacks, error=EvalError, match=None, ckpt_path=None, **options):
    """The step at which the fit ended, and the file that the error names."""
    trainer = trainer_with(*callbacks, **{"max_steps": 30} | options)
    with pytest.raises(error, match=match) as caught:
        trainer.fit(module, ckpt_path=ckpt_path)
    said = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    _, is_saved, path = said.partition(f"Training's state at step {trainer.global_step} was saved to ")
    return trainer.global_step, str(Path(path.removesuffix(".")).relative_to(Path.cwd())) if is_saved else None


def step_in(path):
    return torch.load(path, weights_only=True)["global_step"]


def files():
    return sorted(map(str, Path().rglob("*.ckpt")))


@pytest.mark.parametrize(
    ("saving", "path"),
    [
        ({**BEST, "save_last": True}, "run/last.ckpt"),
        ({"monitor": "train/weight", "save_last": True}, "run/last.ckpt"),
        ({"every_n_train_steps": 5, "save_last": True}, "run/last.ckpt"),
        (BEST, "run/stopped-step=8.ckpt"),
        ({**BEST, "save_last": "link"}, "run/stopped-step=8.ckpt"),
        ({**BEST, "save_last": True, "save_weights_only": True}, "run/stopped-step=8.ckpt"),
        (None, "stopped-step=8.ckpt"),
    ],
)
def test_the_third_failure_leaves_a_checkpoint_that_training_goes_on_from(saving, path):
    savers = [ModelCheckpoint("run", **saving)] if saving else []
    assert stopped(Climber(), failing(), *savers, match="3 evaluations in a row") == (8, path)
    assert torch.load(path, weights_only=True)["optimizer_states"]
    assert fit(Climber(), failing(Echo), ckpt_path=path, max_steps=12).logger.scores() == diagonal(10, 12)
    if saving and saving.get("monitor") == BEST["monitor"]:
        assert weight_in(savers[0].best_model_path) == 2


def test_the_pytorch_lightning_namespace_is_saved_alike():
    module, saver = type("Agent", (Climbs, pl.LightningModule), {})(), pl.callbacks.ModelCheckpoint(".", save_last=True)
    assert stopped(module, failing(), saver, cls=pl.Trainer, logger=False) == (8, "last.ckpt")


def test_a_first_evaluation_that_fails_after_a_resume_saves_the_steps_since():
    fit(Climber(), failing(Echo), ModelCheckpoint(".", **BEST, save_last=True), max_steps=4)
    saver = ModelCheckpoint(".", **BEST, save_last=True)
    assert stopped(Climber(), failing(), saver, ckpt_path="last.ckpt", match="is away") == (6, "last.ckpt")
    assert weight_in("last.ckpt") == 6


def test_a_first_evaluation_that_fails_after_start_after_saves_the_steps_before():
    assert stopped(Climber(), failing(start_after=6)) == (6, "stopped-step=6.ckpt")


def test_the_evaluation_at_the_end_of_an_epoch_or_of_training_saves_too():
    assert stopped(Climber(batches=3), callback(Outage, every_n_epochs=1)) == (9, "stopped-step=9.ckpt")
    assert stopped(Climber(), failing(), max_steps=7) == (7, "stopped-step=7.ckpt")


def test_a_refusal_from_listening_saves_the_steps_that_were_listened_to():
    class Stretches(Climber):
        def __init__(self):
            super().__init__()
            self.env, self.net = pendulum(), torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())

        def training_step(self, batch, batch_idx):
            for _ in range(16):
                obs, _ = self.env.reset()
                self.env.step(2 * self.net(torch.as_tensor(obs)).detach().numpy())
            return super().training_step(batch, batch_idx)

    step, path = stopped(Stretches(), callback(pendulum, policy="net"), match="loop_actions")
    assert weight_in(path) == step > 0


def test_failures_in_the_background_save_the_weights_that_training_has_reached(clean_exit):
    step, path = stopped(Climber(), failing(background=True), ModelCheckpoint(".", **BEST, save_last=True))
    assert (path, weight_in(path)) == ("last.ckpt", step)
    assert step >= 8


def test_a_fault_in_our_own_code_keeps_its_type_and_saves(monkeypatch):
    monkeypatch.setattr(Schedule, "due", lambda self, position: 1 / (5 - position) < 0)
    assert stopped(Climber(), callback(), error=ZeroDivisionError) == (5, "stopped-step=5.ckpt")


def test_the_weights_are_saved_although_our_own_state_cannot_be():
    evaluation = failing(Echo, step_counter=lambda module: module.global_step + 0 // (5 - module.global_step))
    saver = ModelCheckpoint(".", **BEST, save_last=True)
    assert stopped(Climber(), evaluation, saver, error=ZeroDivisionError) == (5, "stopped-step=5.ckpt")
    assert (weight_in("stopped-step=5.ckpt"), weight_in("last.ckpt")) == (5, 4)


class SwapsForValidation(Callback):
    def on_validation_start(self, trainer, module):
        module.actor.weight.data += 0.5

    def on_validation_end(self, trainer, module):
        module.actor.weight.data -= 0.5


def test_a_failure_in_the_validation_loop_saves_trainings_weights_and_not_those_swapped_in():
    callbacks = callback(Outage, during_validation=True), SwapsForValidation(), ModelCheckpoint(".", save_last=True)
    assert stopped(Validated(), *callbacks, val_check_interval=2) == (8, "last.ckpt")
    assert weight_in("last.ckpt") == 8


def test_the_live_and_the_averaged_weights_keep_their_places():
    assert stopped(Climber(), failing(partial(Outage, 2)), WeightAveraging()) == (8, "stopped-step=8.ckpt")
    saved = torch.load("stopped-step=8.ckpt", weights_only=True)
    assert (saved["current_model_state"]["actor.weight"], saved["state_dict"]["actor.weight"]) == (8, 4.5)


def test_once_the_average_has_replaced_the_weights_the_last_checkpoint_stays():
    class Fails(Climber):
        def on_train_end(self):
            self.actor.weight.data += 1  # So there is one more evaluation.
            self.actor.scores = {round(weight): 99.0 for weight in range(9)}

    averaging, saver = WeightAveraging(), ModelCheckpoint(".", every_n_train_steps=1, save_last=True)
    evaluation = callback(partial(Outage, 99), start_after=3, step_counter=lambda module: 3 * bool(module.actor.scores))
    assert stopped(Fails(), evaluation, averaging, saver, max_steps=4) == (4, "stopped-step=4.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["current_model_state"]["actor.weight"] == 4


@pytest.mark.parametrize("diverges", ["weight", "buffer", "statistic", "number"])
def test_a_state_that_has_diverged_does_not_replace_the_last_checkpoint(diverges):
    class Diverges(Climber):
        def __init__(self):
            super().__init__()
            self.weight, self.statistic, self.number = self.actor.weight, torch.zeros(1), 0.0
            self.register_buffer("buffer", torch.zeros(1))

        def forward(self, obs):
            return self.actor(obs) + self.buffer + self.statistic + self.number

        def on_train_batch_start(self, *_):
            if self.global_step == 3 and diverges == "number":
                self.number = torch.nan
            elif self.global_step == 3:
                getattr(self, diverges).data.fill_(torch.nan)

    saver = ModelCheckpoint(".", **BEST, save_last=True)
    assert stopped(Diverges(), failing(Echo), saver, match="non-finite") == (8, "stopped-step=8.ckpt")
    assert step_in("last.ckpt") == 2


def test_a_mask_that_holds_infinity_or_a_sparse_buffer_is_no_divergence():
    module = Climber()
    module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    module.register_buffer("edges", torch.eye(2).to_sparse_csr())
    assert stopped(module, failing(), ModelCheckpoint(".", save_last=True)) == (8, "last.ckpt")


@pytest.mark.parametrize("ckpt_path", [None, "step=2.ckpt"])
def test_the_last_checkpoint_of_a_fit_that_got_further_stays(ckpt_path):
    def saver():
        return ModelCheckpoint(".", "{step}", **BEST, save_last=True, save_top_k=-1, enable_version_counter=False)

    fit(Climber(), failing(Echo), saver(), max_steps=20)
    assert stopped(Climber(), failing(start_after=4), saver(), ckpt_path=ckpt_path) == (4, "stopped-step=4.ckpt")
    assert step_in("last.ckpt") == 20


def test_an_earlier_rescue_is_not_overwritten():
    assert [stopped(Climber(), failing())[1] for _ in range(2)] == ["stopped-step=8.ckpt", "stopped-step=8-v1.ckpt"]


def test_a_refusal_before_any_step_saves_nothing():
    assert stopped(Climber(), failing(partial(Outage, 0)), ModelCheckpoint(".", save_last=True)) == (0, None)
    assert files() == []


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_rl_eval_end"])
def test_an_error_from_the_users_own_hook_saves_nothing(hook):
    def prune(self, *_):
        if self.global_step == 2:
            raise LookupError

    assert stopped(type("Pruned", (Climber,), {hook: prune})(), failing(), error=LookupError) == (2, None)
    assert files() == []


def test_a_save_that_fails_is_told_after_the_error_that_ended_the_fit():
    Path("file").touch()
    told = r"3 evaluations in a row.*\nTraining's state at step 8 could not be saved: \w+Error"
    assert stopped(Climber(), failing(), default_root_dir="file/folder", match=told) == (8, None)


def train_on_two_ranks(strategy, **settings):
    evaluation = failing(policy="actor", **settings)
    fit(Patient(), evaluation, ModelCheckpoint(".", **BEST, save_last=True), strategy=strategy, devices=2, max_steps=30)


class Patient(Climber):
    def on_train_start(self):
        rescue.PATIENCE_S = PATIENCE_S


@pytest.mark.parametrize(("strategy", "background"), [("ddp", False), ("ddp_spawn", False), ("ddp", True)])
def test_the_ranks_save_together(strategy, background):
    script = f"""
        from tests.lightning.test_rescue import train_on_two_ranks
        if __name__ == "__main__":
            train_on_two_ranks({strategy!r}, background={background})
    """
    said = run_forked(script, succeeds=False).stderr
    step = step_in("last.ckpt")
    assert f"Training's state at step {step} was saved to {Path('last.ckpt').resolve()}." in said
    assert weight_in("last.ckpt") == step >= 8


class FaultyOnOneRank(Climber):
    def on_train_batch_start(self, *_):
        if (self.global_rank, self.global_step) == (1, 4):
            (ours,) = (each for each in self.trainer.callbacks if isinstance(each, RLEvalCallback))
            rescue.PATIENCE_S, ours._session.schedule = 0.1, None


def test_a_rank_that_alone_meets_a_fault_of_ours_saves_alone():
    script = """
        from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
        from tests.lightning.test_rescue import FaultyOnOneRank, callback, fit

        _ChildProcessObserver.__init__.__defaults__ = (0.2,)  # How often Lightning looks for a rank that has died.
        fit(FaultyOnOneRank(), callback(), strategy="ddp", devices=2, max_steps=9)
    """
    assert "was saved to" in run_forked(script, succeeds=False).stderr
    assert weight_in("stopped-step=5-rank=1.ckpt") == 5
