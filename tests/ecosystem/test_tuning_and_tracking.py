"""Real Optuna studies, and a real MLflow store on SQLite."""

import lightning as L
import optuna
import pytest
from optuna_integration import PyTorchLightningPruningCallback

from tests.training import Climber, Validated, callback, fit


class PrunesByHook(L.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_rl_eval_end(self, trainer, pl_module, result):
        self.trial.report(result.metrics["avg_reward"], result.step)
        if self.trial.should_prune():
            raise optuna.TrialPruned


@pytest.mark.parametrize(
    ("pruner", "schedule", "reported"),
    [
        (lambda trial: PyTorchLightningPruningCallback(trial, "eval/avg_reward"), {"during_validation": True}, [2, 4]),
        (PrunesByHook, {"every_n_steps": 2}, [0, 2, 4]),
    ],
)
def test_optuna_prunes_on_each_new_score(pruner, schedule, reported):
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(upper=3))
    study.optimize(lambda trial: fit(Validated(batches=2), callback(**schedule), pruner(trial), max_steps=9), 1)
    (trial,) = study.trials
    assert (trial.state, list(trial.intermediate_values.values())) == (optuna.trial.TrialState.PRUNED, reported)


def test_mlflow_cannot_end_a_run_over_our_hparams(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = L.pytorch.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/runs.db")
    fit(Climber(eval_every_n_steps=2e0, eval_num_envs=None), callback(), max_steps=3, logger=logger)
    client = logger.experiment
    assert [each.value for each in client.get_metric_history(logger.run_id, "eval/avg_reward")] == [0, 2, 3]
    params = client.get_run(logger.run_id).data.params
    assert (params["eval_every_n_steps"], params["eval_seed"]) == ("2.0", "1000000")
