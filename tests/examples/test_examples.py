"""The PPO example, for real."""

import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningCLI

from examples.ppo import PPO
from tests.forked import run_forked
from tests.processes import ROOT
from tests.training import Climbs, callback, fit
from tests.wandb_runs import OfflineRun


class Unevaluated(PPO):
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize(
    ("env_id", "settings"), [("CartPole-v1", {}), ("Pendulum-v1", {}), ("CartPole-v1", {"background": True})]
)
def test_final_weights_are_bit_identical_with_and_without_the_callback(env_id, settings):
    def train(*callbacks):
        seed_everything(0, verbose=False)
        module = Unevaluated(env_id, num_envs=4, rollout_steps=32, total_env_steps=640, passes=2)
        return fit(module, *callbacks, max_epochs=1).logger.scores(), module.state_dict()

    env = {"env": "examples.ppo.make_env", "env_kwargs": {"env_id": env_id}}
    scores, evaluated = train(
        callback(
            **env, policy="actor", normalizer="normalizer", step_counter="env_steps", every_n_steps=128, **settings
        )
    )
    _, alone = train()
    assert len(scores) == 6
    assert all(torch.equal(evaluated[name], alone[name]) for name in alone)


def test_the_demo_goes_offline_by_itself_solves_cartpole_and_says_how_to_view_the_run(not_logged_in):
    output = run_forked((ROOT / "examples/ppo.py").read_text(), "--total_env_steps", "40000").stdout
    assert max(OfflineRun().column("eval/avg_reward")) >= 475
    assert re.search(r"wandb leet \S+offline-run", output)


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_cli_reads_the_callback_from_yaml(namespace, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    lightning, cli = import_module(namespace), import_module(f"{namespace}.cli")
    module = type("Module", (Climbs, lightning.LightningModule), {"__init__": lambda self: Climbs.__init__(self)})
    Path("run.yaml").write_text("""
        trainer:
          {max_steps: 3, accelerator: cpu, logger: false, enable_checkpointing: false, callbacks: [
            {class_path: rl_eval_callback.RLEvalCallback, init_args: {
              env: tests.fakes.Echo, policy: actor, every_n_steps: 1e4, info_keys: [], env_kwargs: {length: 2}}}]}
    """)
    found = cli.LightningCLI(module, args=["fit", "--config", "run.yaml", "--trainer.callbacks.num_episodes=3"])
    assert (found.trainer.callback_metrics["eval/avg_reward"], found.trainer.callback_metrics["eval/num_episodes"]) == (
        6,
        3,
    )


def test_the_examples_yaml_runs_with_overrides(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    overrides = ["--model.total_env_steps=4096", "--model.eval_num_episodes=3", "--model.passes=1"]
    trainer = LightningCLI(PPO, args=["fit", "--config", str(ROOT / "examples/ppo.yaml"), *overrides]).trainer
    assert (trainer.callback_metrics["eval/step"], trainer.callback_metrics["eval/num_episodes"]) == (4096, 3)
    assert trainer.checkpoint_callback.best_model_path
