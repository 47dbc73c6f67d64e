"""LeRobot's ACT and diffusion policies on PushT, by the manual's recipe, held to a plain loop."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

from rl_eval_callback import EvalError, Step
from rl_eval_callback.policies.noise.serving import EpisodeNoise, replaced
from tests.fakes import SEED
from tests.training import trainer_with

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")

PAGE = (Path(__file__).parents[2] / "docs/imitation.md").read_text()
RECIPE = {"torch": torch, "__name__": "__main__"}
exec(re.search(r"## Score a LeRobot policy.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], RECIPE)

STATE, ENV_STATE, ACTION = "observation.state", "observation.environment_state", "action"
SIZES, HORIZON = {STATE: 2, ENV_STATE: 16, ACTION: 2}, 8
EPISODES, STEPS = 3, 13  # Episodes end inside a chunk, so a missed reset would show in the next.
ACT = {"chunk_size": HORIZON, "dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1}
DIFFUSION = {"horizon": HORIZON, "down_dims": (8, 16), "diffusion_step_embed_dim": 8, "num_train_timesteps": 3}
POLICIES = {
    "act": ("act", ACT | {"n_action_steps": 5}),
    "act ensemble": ("act", ACT | {"n_action_steps": 1, "temporal_ensemble_coeff": 0.01}),
    "diffusion": ("diffusion", DIFFUSION | {"n_action_steps": 5}),
}


def renamed(obs):
    return {STATE: obs["agent_pos"], ENV_STATE: obs["environment_state"]}


class WithoutPreprocessor(RECIPE["Imitation"]):
    def act(self, obs):
        return self.postprocessor(self.policy.select_action(renamed(obs)))


class WithoutPostprocessor(RECIPE["Imitation"]):
    def act(self, obs):
        return self.policy.select_action(self.preprocessor(renamed(obs)))


class WithoutEither(RECIPE["Imitation"]):
    def act(self, obs):
        return self.policy.select_action(renamed(obs))


def built(name, cls=RECIPE["Imitation"], **options):
    kind, own = POLICIES[name]
    types = {STATE: FeatureType.STATE, ENV_STATE: FeatureType.ENV, ACTION: FeatureType.ACTION}
    features = {key: PolicyFeature(types[key], (size,)) for key, size in SIZES.items()}
    outputs = {ACTION: features.pop(ACTION)}
    config = make_policy_config(
        kind,
        input_features=features,
        output_features=outputs,
        device="cpu",
        pretrained_backbone_weights=None,
        **own | options,
    )
    values = {"mean": 256.0, "std": 100.0, "min": 10.0, "max": 500.0}
    stats = {key: {name: np.full(size, value + size) for name, value in values.items()} for key, size in SIZES.items()}
    return cls(get_policy_class(kind)(config), *make_pre_post_processors(config, dataset_stats=stats))


def demonstrations(config):
    history = (config.n_obs_steps,) if config.type == "diffusion" else ()
    shapes = {STATE: (4, *history, 2), ENV_STATE: (4, *history, 16), ACTION: (4, HORIZON, 2)}
    padding = {"action_is_pad": torch.zeros(4, HORIZON, dtype=torch.bool)}
    return iter([{key: 512 * torch.rand(shape) for key, shape in shapes.items()} | padding for _ in range(2)])


def trained(module, **settings):
    """Each episode's return and the sum of its actions, since few pushes of an untrained policy reach the block."""
    sampling = {"deterministic": module.policy.name != "diffusion", "num_envs": 2}
    scorer = RECIPE["pusht_callback"](
        num_episodes=EPISODES,
        max_episode_steps=STEPS,
        every_n_steps=1,
        episode_metrics={"aim": lambda episode: episode["action"].abs().sum()},
        **sampling | settings,
    )
    trainer = trainer_with(scorer, max_steps=2)
    trainer.fit(module, demonstrations(module.policy.config))
    assert len(set(trainer.logger.column("eval/metrics/aim"))) == 3
    return [(each.reward, each.info["aim"]) for each in scorer.result.episodes]


def plain_loop(module):
    env, found = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos"), []
    module.eval()
    for seed in range(SEED, SEED + EPISODES):
        observation, total, aim = env.reset(seed=seed)[0], 0.0, 0.0
        module.policy.reset()
        for time in range(STEPS):
            batch = {key: torch.tensor(values[None]).float() for key, values in renamed(observation).items()}
            with replaced, (noise := EpisodeNoise(None)):  # All that one observation's call draws is that episode's.
                noise.begin_call(Step(None, None, None, np.int64(time), None, seed=np.int64(seed)))
                action = module.postprocessor(module.policy.select_action(module.preprocessor(batch)))[0]
            observation, reward, *_ = env.step(action.numpy())
            total, aim = total + reward, aim + action.abs().sum().item()
        found.append((total, aim))
    return found


@pytest.mark.parametrize("name", POLICIES)
def test_the_manuals_recipe_gets_the_score_of_a_plain_loop(name):
    module = built(name)
    np.testing.assert_allclose(trained(module), plain_loop(module), rtol=1e-4, atol=1e-4)


def test_processors_that_are_set_to_change_nothing_are_accepted():
    module = built("act", normalization_mapping=dict.fromkeys(("STATE", "ACTION"), NormalizationMode.IDENTITY))
    np.testing.assert_allclose(trained(module), plain_loop(module), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["act", "diffusion"])
@pytest.mark.parametrize(
    ("cls", "key"), [(WithoutPreprocessor, STATE), (WithoutPostprocessor, ACTION), (WithoutEither, STATE)]
)
def test_a_policy_that_leaves_out_a_processor_is_refused(name, cls, key):
    with pytest.raises(EvalError, match=f"does not apply the statistics of '{key}'.*unused_normalizer"):
        trained(built(name, cls))


def test_diffusion_must_be_allowed_to_sample():
    with pytest.raises(EvalError, match="deterministic=False"):
        trained(built("diffusion"), deterministic=True)


@pytest.mark.parametrize("name", ["act", "diffusion"])
def test_a_checkpoint_repeats_its_score_and_is_refused_without_the_datasets_statistics(name):
    def scorer():
        return RECIPE["pusht_callback"](num_episodes=2, max_episode_steps=STEPS, deterministic=name == "act")

    def validated(module):
        module.validation_step = lambda *_: None
        trainer_with(again := scorer()).validate(module, [0], ckpt_path="last.ckpt", verbose=False)
        return again.result.episodes

    trainer = trainer_with(first := scorer(), max_steps=2)
    trainer.fit(module := built(name), demonstrations(module.policy.config))
    trainer.save_checkpoint("last.ckpt")
    assert validated(built(name)) == first.result.episodes
    blank = built(name)
    blank.preprocessor, blank.postprocessor = make_pre_post_processors(blank.policy.config)
    with pytest.raises(EvalError, match="same_as_scored"):
        validated(blank)
