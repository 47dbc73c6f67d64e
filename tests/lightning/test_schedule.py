"""When the callback evaluates, and which weights it sees."""

import copy

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from tests.clocks import Clock, use_clock
from tests.fakes import Echo
from tests.training import Climber, Validated, callback, diagonal, fit, trainer_with, weight_in


@pytest.mark.parametrize("batches", [None, 1, 4, 7])
@pytest.mark.parametrize(("steps", "expected"), [(10, (0, 4, 8, 10)), (8, (0, 4, 8))])
def test_evaluations_come_before_training_on_each_multiple_and_at_the_end(batches, steps, expected):
    trainer = fit(Climber(batches=batches), callback(every_n_steps=4), max_steps=steps, max_epochs=-1)
    assert trainer.logger.scores() == diagonal(*expected)


@pytest.mark.parametrize("counter", ["env_steps", lambda module: torch.tensor(module.env_steps)])
def test_a_counter_that_jumps_is_evaluated_as_it_crosses(counter):
    trainer = fit(Climber(stride=3), callback(every_n_steps=10, step_counter=counter), max_steps=10)
    assert trainer.logger.scores() == [(0, 0), (12, 4), (21, 7), (30, 10)]


def test_several_multiples_in_one_batch_make_one_evaluation():
    trainer = fit(Climber(stride=35), callback(every_n_steps=10, step_counter="env_steps"), max_steps=2)
    assert trainer.logger.column("eval/step") == [0, 35, 70]


def test_gradient_accumulation_evaluates_each_step_once():
    trainer = fit(Climber(), callback(every_n_steps=1), max_steps=3, accumulate_grad_batches=4)
    assert trainer.logger.scores() == diagonal(0, 1, 2, 3)


def test_a_schedule_by_epochs_evaluates_on_each_multiple_and_at_the_end():
    trainer = fit(Climber(batches=3), callback(every_n_epochs=2), max_epochs=5)
    assert trainer.logger.scores() == diagonal(0, 6, 12, 15)


class TwoOptimizers(Climber):
    def __init__(self, wrapped=True):
        super().__init__(batches=4)
        self.automatic_optimization, self.wrapped, self.critic = False, wrapped, nn.Linear(1, 1)

    def configure_optimizers(self):
        return [super().configure_optimizers(), torch.optim.SGD(self.critic.parameters(), lr=1)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers(self.wrapped) * 2:
            optimizer.zero_grad()
            self.manual_backward(-self.actor.weight)
            optimizer.step()


def test_the_steps_of_several_optimizers_all_count_towards_the_schedule():
    trainer = fit(TwoOptimizers(), callback(every_n_steps=6), max_epochs=1)
    assert trainer.logger.scores() == [(0, 0), (8, 4), (12, 6), (16, 8)]


def test_a_counter_that_never_moves_is_mentioned_once_and_the_final_weights_are_scored():
    with pytest.warns(UserWarning, match="global_step has stayed at 0") as told:
        trainer = fit(TwoOptimizers(wrapped=False), callback(every_n_steps=1), max_epochs=1)
    assert trainer.logger.scores() == [(0, 0), (0, 8)]
    assert sum("has stayed" in str(each.message) for each in told) == 1


def test_the_first_evaluation_waits_for_lazy_parameters():
    class Lazy(Climber):
        def __init__(self):
            super().__init__()
            self.encoder = nn.LazyLinear(1)

        def forward(self, obs):
            return self.actor(obs) + 0 * self.encoder(obs)

        def training_step(self, batch, batch_idx):
            self.encoder(torch.ones(1, 1))
            return super().training_step(batch, batch_idx)

    assert fit(Lazy(), callback(every_n_steps=3), max_steps=3).logger.scores() == diagonal(1, 3)


def test_the_first_evaluation_waits_for_statistics_that_appear_at_first_use():
    class Normalizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", None)

        def forward(self, obs):
            return obs - self.mean

    class Late(Climber):
        def training_step(self, batch, batch_idx):
            self.normalizer.mean = torch.zeros(1)
            return super().training_step(batch, batch_idx)

    module = Late()
    module.normalizer = Normalizer()
    assert fit(module, callback(every_n_steps=3, normalizer="normalizer"), max_steps=3).logger.scores() == diagonal(
        1, 3
    )


def copy_weight(module):
    module.ema.weight.data.copy_(module.actor.weight)


class CopiesInCallback(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        copy_weight(module)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "callback"])
def test_an_average_that_is_updated_late_is_seen(hook):
    cls = type("Ema", (Climber,), {hook: lambda self, *_: copy_weight(self)})
    module = cls(batches=1)
    module.ema = copy.deepcopy(module.actor)
    later = [CopiesInCallback()] if hook == "callback" else []
    trainer = fit(module, callback(policy="ema", every_n_steps=2), *later, max_epochs=4)
    assert trainer.logger.scores() == diagonal(0, 2, 4)


def test_what_the_module_sets_up_and_changes_in_its_first_and_last_hooks_is_seen():
    class Late(Climber):
        def on_train_start(self):
            self.policy = self.actor

        def on_train_end(self):
            self.actor.weight.data.fill_(50)

    assert fit(Late(), callback(policy="policy", every_n_steps=2), max_steps=2).logger.scores() == [
        (0, 0),
        (2, 2),
        (2, 50),
    ]


def test_a_copy_of_the_module_made_during_a_hook_does_not_drag_the_callback_along():
    class Hooked(Climber):
        def on_train_batch_end(self, *_): ...

    class Copies(ModelCheckpoint):
        def on_train_batch_end(self, trainer, module, *_):
            self.copy = copy.deepcopy(module)

    module, copies = Hooked(), Copies()
    fit(module, callback(), copies, max_steps=1)
    assert copies.copy.on_train_batch_end.__self__ is copies.copy
    assert "on_train_batch_end" not in vars(module)


@pytest.mark.parametrize("weights_only", [False, True])
def test_weight_averaging_scores_the_average_that_its_checkpoints_hold(weights_only):
    saver = ModelCheckpoint(monitor="eval/avg_reward", mode="max", save_top_k=-1, save_weights_only=weights_only)
    trainer = fit(Climber(), callback(every_n_steps=3), WeightAveraging(), saver, max_steps=7)
    assert trainer.logger.scores() == [(0, 0), (3, 2), (6, 3.5), (7, 4)]
    assert [weight_in(path) for path in saver.best_k_models] == [0, 2, 3.5, 4]


def test_a_second_fit_starts_over_with_a_new_trainer_and_carries_on_with_the_same():
    evaluation, module = callback(every_n_steps=2), Climber(batches=3)
    assert fit(Climber(), evaluation, max_steps=2).logger.scores() == diagonal(0, 2)
    trainer = fit(module, evaluation, max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    assert trainer.logger.scores() == diagonal(0, 2, 3, 4, 6)


def test_validate_and_test_leave_the_fits_schedule_alone():
    class Tested(Validated):
        test_dataloader, test_step = Validated.val_dataloader, Validated.validation_step

    module, trainer = Tested(batches=2), trainer_with(callback(every_n_steps=2), max_epochs=2)
    trainer.validate(module, verbose=False)
    trainer.fit(module)
    trainer.test(module, verbose=False)
    assert (trainer.logger.scores(), trainer.logger.scores("eval_test")) == (diagonal(0, 0, 2, 4), diagonal(4))


def test_a_costly_schedule_is_mentioned_once_with_an_interval_that_would_do(monkeypatch):
    clock = use_clock(monkeypatch, Clock(tick=0), "lightning.schedule", "lightning.session")

    class Slow(Echo):
        def step(self, action):
            clock.now += 5
            return super().step(action)

    class Clocked(Climber):
        def on_train_batch_start(self, *_):
            clock.now += 1

    with pytest.warns(UserWarning, match=r"50% of the wall time. `every_n_steps=45`") as told:
        fit(Clocked(), callback(Slow(), num_episodes=1, every_n_steps=5), max_steps=30)
    assert sum("wall time" in str(each.message) for each in told) == 1
