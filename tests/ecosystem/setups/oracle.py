"""The plain loop that each set-up must equal, and the fit that it is compared after."""

import lightning as L
import numpy as np
import torch

from tests.commands import json_of

SEED = 1_000_000
EPISODES = 3


def plain_loop(make_env, play):
    """(return, length) of each episode. `play(env, observation)` yields what each `env.step` gave."""
    scores = []
    for index in range(EPISODES):
        env, rewards = make_env(), []
        with torch.no_grad():
            for _, reward, terminated, truncated, _ in play(env, env.reset(seed=SEED + index)[0]):
                rewards.append(float(reward))
                if terminated or truncated:
                    break
        env.close()
        scores.append((sum(rewards), len(rewards)))
    return scores


def acting(act):
    """The `play` of a policy without memory, which is given one observation."""

    def play(env, observation):
        while True:
            yield (step := env.step(act(observation)))
            observation = step[0]

    return play


def assert_scores(result, expected):
    """A network's last bits depend on the size of the batch, so returns are equal up to rounding."""
    np.testing.assert_allclose([(episode.reward, episode.length) for episode in result.episodes], expected, rtol=1e-4)


def fit(module, evaluation, *data, steps=40, package=L, **arguments):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = package.Trainer(max_steps=steps, callbacks=[evaluation], enable_model_summary=False, **quiet, **arguments)
    trainer.fit(module, *data)
    return evaluation.result


def assert_checkpoint_scores(module, expected, *flags, cls=None):
    """`rl-eval` builds the module anew from its last weights, and gives the same episodes."""
    module.trainer.save_checkpoint("last.ckpt", weights_only=False)
    cls = cls or type(module)
    (line,) = json_of("last.ckpt", "--module", f"{cls.__module__}.{cls.__name__}", *flags)
    found = [(episode["reward"], episode["length"]) for episode in line["episodes"]]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
