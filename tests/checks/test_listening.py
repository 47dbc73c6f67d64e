"""The callback listens to how training acts: a right set-up gets its plain loop's score, and a wrong one is refused."""

import copy
import json
import random
import re
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from lightning.pytorch.callbacks import LambdaCallback

from rl_eval_callback import EvalError, evaluate
from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.errors import CHECKS
from rl_eval_callback.lightning.listener import Listener
from tests import agents
from tests.agents import cartpole, cleanrl_env, pendulum
from tests.fakes import Echo, plain_loop, records
from tests.forked import run_forked
from tests.processes import ROOT
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


def built(make, seed=0):
    L.seed_everything(seed, verbose=False)
    return make()


def train(module, steps=45, others=(), options=None, **settings):
    evaluation = callback(**{"env": module.test_env, "policy": "actor", "num_episodes": 3, **settings})
    fit(module, evaluation, *others, max_steps=steps, **options or {})
    return evaluation


def assert_plain_loops_score(module, evaluation):
    expected = plain_loop(module.test_env, module.eval().play, 3)
    np.testing.assert_allclose(records(evaluation.result), expected, rtol=1e-4)


def times(factor, network):
    return lambda module: lambda obs: getattr(module, network)(obs * factor)


def quintuple(obs):
    return obs * 5


class Quintuples(gym.ObservationWrapper):
    observation = staticmethod(quintuple)


class Widens(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(env.observation_space.low, env.observation_space.high, dtype=np.float64)

    def observation(self, observation):
        return observation.astype(np.float64)


def behind(wrapper):
    return partial(agents.OffPolicy, lambda: wrapper(pendulum()))


CLEANRL = {"policy": "agent.actor_mean", "env": cleanrl_env}
NORMALIZED = {**CLEANRL, "env": partial(cleanrl_env, True), "normalizer": "envs"}
RIGHT = {
    "cleanrl": (agents.CleanPPO, CLEANRL),
    "cleanrl-in-subprocesses": (partial(agents.CleanPPO, True, gym.vector.AsyncVectorEnv), NORMALIZED),
    "dqn-template": (agents.TemplateDQN, {"policy": None}),
    "minibatches-of-one": (partial(agents.TemplateDQN, batch_size=1, epsilon=0.9), {"policy": None}),
    "list-of-envs": (agents.ManyEnvs, {"policy": None}),
    "ppo-template": (agents.TemplatePPO, {"policy": None}),
    "sac-warm-up": (agents.SAC, {}),
    "sac-warm-up-on-minibatches-of-one": (partial(agents.SAC, batch_size=1), {}),
    "own-evaluation-loop": (agents.Probed, {}),
    "td3": (agents.TD3, {}),
    "td3-without-noise": (partial(agents.TD3, 0), {}),
    "td3-warm-up": (partial(agents.TD3, warm_up=25), {}),
    "drifting-noise": (agents.DriftingDDPG, {"steps": 150}),
    "updates-after-it-answers": (partial(agents.Whitened, False), {"normalizer": "whiten"}),
    "updates-on-minibatches-too": (partial(agents.WhitenedEverywhere, False), {"normalizer": "whiten"}),
    "ema": (agents.Averaged, {"policy": "ema"}),
    "function-of-the-envs-statistics": (agents.BehindNormalizer, {"normalizer": "standardized"}),
    "offline": (agents.Cloning, {}),
    "held-out": (partial(agents.HeldOut, partial(pendulum, g=5.0), lambda: pendulum(g=10.0)), {}),
    "held-out-default": (partial(agents.HeldOut, partial(agents.Slope, 3.0), lambda: agents.Slope(1.0)), {}),
    "wrapper-that-only-records": (behind(agents.Logs), {"env": pendulum}),
    "we-clip-in-the-wrappers-place": (behind(wrappers.ClipAction), {"env": pendulum, "clip_actions": True}),
    "cast-that-keeps-values": (behind(partial(wrappers.DtypeObservation, dtype=np.float64)), {"env": pendulum}),
    "cast-to-what-it-is": (behind(partial(wrappers.DtypeObservation, dtype=np.float32)), {"env": pendulum}),
    "own-cast-that-keeps-values": (behind(Widens), {"env": pendulum}),
    "wrapper-that-flattens-nothing": (behind(wrappers.FlattenObservation), {"env": pendulum}),
}

# The module, the mistake, the check that refuses it, and the settings that its advice leads to.
ACTS, TASK = "acts_as_training", "training_task"
SCALED_DQN = partial(agents.TemplateDQN, prepare=quintuple)
WRONG = {
    "cleanrl-bare-env": (agents.CleanPPO, {**CLEANRL, "env": pendulum}, TASK, CLEANRL),
    "cleanrl-no-normalizer": (partial(agents.CleanPPO, True), CLEANRL, TASK, NORMALIZED),
    "pixels": (agents.PixelDQN, {"policy": None}, ACTS, {"policy": times(1 / 255, "net")}),
    "rarely-greedy": (
        partial(SCALED_DQN, epsilon=0.95),
        {"policy": None, "steps": 200},
        ACTS,
        {"policy": times(5, "net")},
    ),
    "list-of-envs": (
        partial(agents.ManyEnvs, 0.2, prepare=quintuple),
        {"policy": None},
        ACTS,
        {"policy": None, "normalizer": lambda _: quintuple},
    ),
    "ppo-template": (partial(agents.TemplatePPO, quintuple), {}, ACTS, {"policy": times(5, "actor")}),
    "three-updates-a-step": (partial(agents.Replaying, 0.2), {}, ACTS, {"policy": times(0.2, "ema")}),
    "ema": (partial(agents.Averaged, 0.2), {"policy": "ema"}, ACTS, {"policy": times(0.2, "ema")}),
    "idle-wrapper-is-no-excuse": (
        SCALED_DQN,
        {"policy": None, "env": lambda: agents.Logs(cartpole())},
        ACTS,
        {"policy": None, "env": lambda: Quintuples(cartpole())},
    ),
    "action-wrapper-is-no-excuse": (
        partial(agents.Averaged, 0.2),
        {"env": lambda: wrappers.ClipAction(pendulum())},
        ACTS,
        {"policy": times(0.2, "ema")},
    ),
    "module-normalizer": (partial(agents.Whitened, False), {}, ACTS, {"normalizer": "whiten"}),
    "plain-statistics": (agents.VectorA2C, {}, ACTS, {"normalizer": "obs_rms"}),
    "hand-written-wrapper": (agents.BehindShifts, {}, TASK, {"normalizer": "env.shift"}),
    "offline": (partial(agents.Cloning, True), {}, "unused_normalizer", {"normalizer": "moments"}),
    "squashed-in-the-loop": (
        agents.SquashingDDPG,
        {},
        "clipping",
        {"policy": lambda module: lambda obs: 2 * (module.actor(obs) / 4).tanh()},
    ),
    "cast-to-whole-numbers": (behind(partial(wrappers.DtypeObservation, dtype=np.int32)), {"env": pendulum}, TASK, {}),
    "cast-that-rounds": (behind(partial(wrappers.DtypeObservation, dtype=np.float16)), {"env": pendulum}, TASK, {}),
    "scaled-actions": (behind(agents.Doubles), {"env": pendulum}, TASK, {}),
    "repeated-actions": (behind(agents.Repeats), {"env": pendulum}, TASK, {}),
    "rescaled-actions": (behind(lambda env: wrappers.RescaleAction(env, -1, 1)), {"env": pendulum}, TASK, {}),
    "keyword": (partial(agents.OffPolicy, partial(pendulum, g=5.0)), {"env": pendulum}, TASK, {}),
    "keyword-without-a-spec": (
        partial(agents.OffPolicy, partial(agents.Slope, 3.0)),
        {"env": lambda: agents.Slope()},
        TASK,
        {},
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_set_up_gets_its_plain_loops_score(name):
    make, settings = RIGHT[name]
    module = built(make)
    assert_plain_loops_score(module, train(module, **settings))


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_refused_and_the_advice_mends_it(name):
    make, mistake, check, mended = WRONG[name]
    with pytest.raises(EvalError, match=rf'skip_checks=\["{check}"\]'):
        train(built(make), **mistake)
    module = built(make)
    assert_plain_loops_score(module, train(module, **mended))


def test_a_cast_that_the_policy_can_tell_is_refused():
    class ScalesBytes(agents.TemplateDQN):
        def forward(self, x):
            return self.net(x / 255 if x.dtype == torch.uint8 else x)

    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 4))
    module = ScalesBytes(lambda: wrappers.DtypeObservation(agents.Catch(), np.float32), net)
    with pytest.raises(EvalError, match="The training env has DtypeObservation"):
        train(module, env=agents.Catch, policy=None)


def test_a_normalizer_that_updates_before_it_answers_is_no_mismatch():
    module = built(partial(agents.Whitened, True))
    assert_plain_loops_score(module, train(module, normalizer="whiten"))


def test_a_wrapper_and_its_method_as_the_normalizer_are_not_both_applied():
    with pytest.raises(EvalError, match="Shifts and `normalizer` would both normalize"):
        train(agents.BehindShifts(), env=lambda: agents.Shifts(pendulum()), normalizer="env.shift")


def test_statistics_that_cannot_be_called_are_advised_a_method_that_works():
    def make():
        module = agents.VectorA2C()
        module.obs_rms = wrappers.utils.RunningMeanStd(shape=(3,))
        return module

    with pytest.raises(EvalError, match="Write a method of the module"):
        train(built(make), normalizer="obs_rms")
    module = built(make)
    assert_plain_loops_score(module, train(module, normalizer="standardized"))


def test_a_suite_is_held_to_training():
    module, tasks = built(agents.TD3), {"earth": pendulum, "moon": partial(pendulum, g=1.6)}
    metrics = train(module, env=None, tasks=tasks).result.metrics
    assert metrics["moon/avg_reward"] == pytest.approx(np.mean(plain_loop(tasks["moon"], module.play, 3), 0)[0])
    with pytest.raises(EvalError, match=ACTS):
        train(built(partial(agents.Averaged, 0.2)), env=None, tasks=tasks)


def test_a_skipped_check_lets_the_set_up_be_scored_as_it_is():
    module = built(partial(agents.Averaged, 0.2))
    evaluation = train(module, policy="ema", skip_checks=[ACTS])
    module.scale = 1
    assert_plain_loops_score(module, evaluation)


@pytest.mark.parametrize("make", [partial(agents.Averaged, 0.2), behind(agents.Doubles)])
def test_an_early_finding_still_refuses_if_the_first_score_arrives_late(make, monkeypatch):
    after_batch = Listener.after_batch
    monkeypatch.setattr(
        Listener,
        "after_batch",
        lambda self, batches, ours, last: after_batch(self, batches, ours if last else None, last),
    )
    with pytest.raises(EvalError, match="skip_checks"):
        train(built(make), env=pendulum)


def test_a_check_that_first_fires_late_warns_once_and_training_goes_on():
    module = built(agents.Averaged)
    rescale = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(module, "scale", 1 + trainer.global_step // 40)
    )
    with pytest.warns(UserWarning, match="We would not act as training does") as caught:
        train(module, 300, [rescale])
    assert (sum("skip_checks" in str(each.message) for each in caught), module.global_step) == (1, 300)


def test_squashing_that_shows_late_only_warns_for_a_policy_without_layers():
    module = built(agents.OffPolicy)
    module.explore = lambda _: np.float32([1.5])
    with pytest.warns(UserWarning, match="training squashes or rescales"):
        train(module, 100, policy=lambda m: lambda obs: obs[:, :1] * 0 + 5 * (m.global_step > 40), every_n_steps=25)


def test_listening_is_silent_where_training_never_calls_the_policy_on_the_envs_rows():
    module = built(partial(agents.Averaged, 0.2, warm_up=1000))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        evaluation = train(module, policy="ema")
    module.scale = 1
    assert_plain_loops_score(module, evaluation)


@pytest.mark.parametrize("name", ["cleanrl", "ppo-template", "td3", "updates-on-minibatches-too", "list-of-envs"])
def test_listening_leaves_training_bit_identical(name):
    def outcome(listens):
        make, settings = RIGHT[name]
        module = built(make)
        train(module, every_n_steps=10, **settings) if listens else fit(module, max_steps=45)
        draws = torch.rand(1).item(), np.random.random(), random.random()
        return [each.tolist() for each in module.state_dict().values()], draws

    assert outcome(listens=True) == outcome(listens=False)


def stand_ins(module):
    patches = [name for layer in all_layers(module.env) for name in ("step", "reset") if name in vars(layer)]
    hooks = (torch.nn.modules.module._global_forward_pre_hooks, *(each._forward_pre_hooks for each in module.modules()))
    return len(patches) + sum(map(len, hooks))


def test_looks_grow_rare_and_leave_nothing_in_between():
    module, seen = built(partial(agents.TD3, make=lambda: agents.Logs(pendulum()))), []
    train(module, 1000, [LambdaCallback(on_train_batch_end=lambda *_: seen.append(stand_ins(module)))])
    assert seen[2]
    assert 0 < np.count_nonzero(seen[500:]) < 40
    assert stand_ins(module) == 0


def test_a_refusal_leaves_no_patch_or_hook():
    module = built(partial(agents.Averaged, 0.2))
    with pytest.raises(EvalError):
        train(module)
    assert stand_ins(module) == 0


def test_a_copy_of_the_env_that_is_made_while_we_listen_is_an_env_of_its_own():
    module, copies = built(agents.OffPolicy), []
    train(module, 3, [LambdaCallback(on_train_batch_end=lambda *_: copies.append(copy.deepcopy(module.env)))])
    copies[1].step(np.zeros(1))
    assert (copies[1]._elapsed_steps, module.env._elapsed_steps) == (3, 3)


def compiled(scale):
    module = built(partial(agents.Averaged, scale))
    module.actor = torch.compile(module.actor, backend="eager")
    module.play = module.explore
    return module


def test_a_compiled_actor_is_heard_and_not_compiled_again():
    torch.compiler.reset()
    with pytest.raises(EvalError, match=ACTS):
        train(compiled(0.2))
    module = compiled(1.0)
    fit(module, max_steps=2)
    with torch.compiler.set_stance("fail_on_recompile"):
        evaluation = train(module)
    assert_plain_loops_score(module, evaluation)


class CachesItsMean:
    """As d3rlpy's scalers do."""

    def __init__(self):
        self.mean, self.tensor = np.array([0.1, 0.2, 0.3]), None

    def centred(self, obs):
        if self.tensor is None:
            self.tensor = torch.tensor(self.mean, dtype=torch.float32)
        return obs - self.tensor


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_mean_that_the_policy_applies_through_a_cached_copy_is_in_use(is_cached):
    module = Climber()
    module.scaler = CachesItsMean()
    if is_cached:
        module.scaler.centred(0)
    evaluation = callback(pendulum, policy=lambda module: lambda obs: module.scaler.centred(obs)[:, :1])
    fit(module, evaluation, max_steps=1)
    expected = plain_loop(pendulum, lambda obs: obs[:1] - np.float32(0.1), 2)
    np.testing.assert_allclose(records(evaluation.result), expected)
    with pytest.raises(EvalError, match="unused_normalizer"):
        fit(module, callback(pendulum, policy=lambda _: lambda obs: obs[:, :1]), max_steps=1)


def test_a_module_that_is_compiled_as_a_whole_is_scored():
    module = built(agents.Cloning)
    module.training_step = lambda *_: module.actor(module.data).square().mean()
    assert_plain_loops_score(module, train(torch.compile(module, backend="eager"), 25))


def on_two_ranks():
    """First a module whose clipping only rank 0 hears, then a mistake."""
    options = {"strategy": "ddp", "devices": 2}
    module = built(agents.TD3)
    evaluation = train(module, options=options)
    assert_plain_loops_score(module, evaluation)
    with pytest.raises(EvalError, match=ACTS):
        train(built(partial(agents.Averaged, 0.2)), options=options)
    Path(f"rank{module.global_rank}").write_text(json.dumps(evaluation.state_dict()["clips"]))


def test_both_ranks_learn_what_rank_zero_hears():
    run_forked("""
        from tests.checks.test_listening import on_two_ranks
        on_two_ranks()
    """)
    assert [json.loads(Path(f"rank{rank}").read_text()) for rank in range(2)] == [True, True]


class Bounded(Echo):
    action_space = gym.spaces.Box(-2, 2, (1,))

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * self.t, *rest


@pytest.mark.parametrize(("clips", "expected"), [(True, 7), (False, 10.5)])
def test_clip_actions_decides_and_the_rate_counts_steps_before_clipping(clips, expected):
    # The actions are 1.5, 1.5, 3 and 4.5.
    metrics = evaluate(lambda obs: obs, partial(Bounded, 1.5, 4), clip_actions=clips, num_episodes=1).metrics
    assert (metrics["avg_reward"], metrics["out_of_bounds_rate"]) == (expected, 0.5)


def test_without_training_to_listen_to_we_ask_if_clipping_changes_the_score():
    with pytest.raises(EvalError, match="Pass `clip_actions=True` if training clips"):
        evaluate(lambda obs: obs, partial(Bounded, 1.5, 4))
    assert evaluate(lambda obs: obs[:, :1] + 9, "Pendulum-v1", num_episodes=2).metrics["out_of_bounds_rate"] == 1


def test_training_that_does_not_clip_is_scored_unclipped():
    module = built(agents.OffPolicy)
    module.actor[-1].bias.data += 5
    evaluation = train(module)
    assert_plain_loops_score(module, evaluation)
    assert (evaluation.state_dict()["clips"], evaluation.result.metrics["out_of_bounds_rate"]) == (False, 1)


@pytest.mark.parametrize("every_n_steps", [95, 1000])
def test_clipping_that_begins_late_is_found(every_n_steps):
    module = built(partial(agents.Growing, 170))
    assert_plain_loops_score(module, train(module, 200, every_n_steps=every_n_steps))


@pytest.mark.parametrize("every_n_steps", [10, 1000])
def test_we_say_so_if_training_never_shows_whether_it_clips(every_n_steps):
    with pytest.warns(UserWarning, match="Pass `clip_actions=True` if training clips"):
        train(built(partial(agents.Growing, 30)), 30, every_n_steps=every_n_steps)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_resumed_run_clips_as_its_checkpoint_says_and_format_1_never_did(stored_format):
    module = built(partial(agents.Growing, 1))
    evaluation = train(module, 10)
    module.trainer.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    state = checkpoint["callbacks"][evaluation.state_key]
    assert state["clips"] is True
    if stored_format == 1:
        state["format"] = 1
        del state["clips"]
    torch.save(checkpoint, "last.ckpt")

    resumed = built(partial(agents.TD3, warm_up=1000))  # It gives nothing to hear.
    evaluation = train(resumed, 12, options={"ckpt_path": "last.ckpt"})
    if stored_format == 1:
        resumed.play = partial(agents.OffPolicy.play, resumed)
    assert_plain_loops_score(resumed, evaluation)


def test_every_check_has_a_row_in_the_docs():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/checks.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(CHECKS)
