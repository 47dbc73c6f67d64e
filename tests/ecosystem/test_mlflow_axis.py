"""A real MLflow store on SQLite."""

from lightning.pytorch.loggers import MLFlowLogger

from tests.training import Climber, callback, fit


def test_mlflow_plots_against_the_step_counter(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/runs.db")
    fit(Climber(), callback(step_counter="env_steps", every_n_steps=6), max_steps=4, logger=logger)
    history = logger.experiment.get_metric_history(logger.run_id, "eval/avg_reward")
    assert [(each.step, each.value) for each in history] == [(0, 0), (6, 2), (12, 4)]
