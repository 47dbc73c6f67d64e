"""Every way to open a checkpoint, each giving the score that it then earns."""

import json
import shutil
import warnings

from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import EvalError, evaluate, restore_policy
from rl_eval_callback.settings import PARSERS
from rl_eval_callback.settings.selectors import select
from tests.commands import command
from tests.training import Validated, callback, fit, trainer_with

DOORS = ("command", "validate", "test", "restore_policy", "resume")
ECHO = "tests.fakes:Echo"


class Tested(Validated):
    """It learns in `learn`, unless it `is_done`, and never changes its weights. So a resume repeats the score."""

    __test__ = is_done = False

    def test_dataloader(self):
        return range(1)

    def test_step(self, batch, batch_idx):
        pass

    def learn(self):
        pass

    def training_step(self, batch, batch_idx):
        self.is_done or self.learn()
        return self.actor.weight * 0


def ranked(module, steps=2, options=None, **settings):
    """The path and the score of the last checkpoint that a fit ranks."""
    shutil.rmtree("ranked", ignore_errors=True)
    saver = ModelCheckpoint("ranked", "{step}", monitor="eval/avg_reward", mode="max", save_top_k=-1)
    fit(module, callback(**{"env": ECHO, **settings}), saver, max_steps=steps, **options or {})
    path, score = list(saver.best_k_models.items())[-1]
    return path, score.item()


def through(door, cls, path, *flags, **settings):
    """Raises `EvalError` where the door refuses, and also where a resume warns that it has lost something."""
    settings = {"env": ECHO, **settings}
    if door == "command":
        arguments = [path, "--module", f"{cls.__module__}.{cls.__name__}", "--trust", settings["env"], *flags]
        if (outcome := command(*arguments, "--json", status=None)).status:
            raise EvalError(outcome.err)
        return json.loads(outcome.out)["metrics"]["avg_reward"]
    module, evaluation = cls.load_from_checkpoint(path), callback(**settings)
    if door == "restore_policy":
        restore_policy(path, module)
        policy = select("policy", settings.get("policy", module), module)
        normalizer = select("normalizer", settings.get("normalizer"), module)
        plain = {name: value for name, value in settings.items() if name in PARSERS}
        result = evaluate(policy, settings["env"], normalizer=normalizer, **{"num_episodes": 2, **plain})
        return result.metrics["avg_reward"]
    if door == "resume":
        module.is_done = True
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            fit(module, evaluation, ckpt_path=path, max_steps=9)
        if lost := [str(each.message) for each in told if "same_as_scored" in str(each.message)]:
            raise EvalError(lost[0])
    else:
        getattr(trainer_with(evaluation), door)(module, ckpt_path=path, verbose=False)
    return evaluation.result.metrics["avg_reward"]
