"""Which episodes are played, where they end, and which steps count."""

import math
import random
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import MODES, SEED, Corridor, Echo, Opaque, Spy, TensorCorridor, mlp, plain_loop, records, sync, zeros


def kinds(**corridor):
    """The same task in each form that an env can take, with two rows."""
    make = partial(Corridor, **corridor)
    forms = {"factory": lambda: make, "single": make, "tensor": lambda: TensorCorridor(2, **corridor)}
    for mode in MODES:
        forms[f"sync-{mode.name}"] = partial(sync, make, 2, mode)
        forms[f"opaque-{mode.name}"] = lambda mode=mode: Opaque(sync(make, 2, mode))
        forms[f"async-{mode.name}"] = lambda mode=mode: lambda: AsyncVectorEnv([make] * 2, autoreset_mode=mode)
    forms["async-unshared"] = lambda: lambda: AsyncVectorEnv([make] * 2, shared_memory=False)
    return forms


every_kind = pytest.mark.parametrize("kind", kinds())


@every_kind
def test_three_step_episodes_count_three_steps(kind):
    result = evaluate(zeros, kinds()[kind](), num_episodes=5, num_envs=2)
    assert records(result) == [(3.0, 3)] * 5
    assert [(each.index, each.seed, each.ended) for each in result.episodes] == [
        (i, SEED + i, "terminated") for i in range(5)
    ]


@every_kind
def test_short_episodes_are_not_favoured(kind):
    result = evaluate(zeros, kinds(lengths=(1, 10))[kind](), num_episodes=4, num_envs=2)
    assert result.lengths.tolist() == result.returns.tolist() == [1, 10, 1, 10]
    assert result.metrics["avg_length"] == 5.5


@every_kind
def test_success_is_read_on_the_last_step(kind):
    env = kinds(lengths=(2, 5), info=lambda t, length: {"success": t == length})[kind]()
    assert evaluate(zeros, env, num_episodes=4).metrics["success_rate"] == 1


@every_kind
def test_a_goal_that_is_reached_and_lost_counts_once_but_not_at_the_end(kind):
    metrics = evaluate(zeros, kinds(info=lambda t, _: {"is_success": t == 2})[kind](), num_episodes=3).metrics
    assert (metrics["success_once"], metrics["success_rate"]) == (1, 0)


@every_kind
def test_info_keys_are_reduced_over_an_episodes_own_steps(kind):
    def info(t, length):
        return {"a": t * 1.0, "b": t * 1.0, "c": -t * 1.0, "deep": {"d": t * 1.0}, "metrics": {"size": length * 1.0}}

    keys = {"a": "sum", "b": "mean", "c": "max", "deep.d": "last"}
    result = evaluate(zeros, kinds(lengths=(2, 4), info=info)[kind](), num_episodes=2, info_keys=keys)
    assert [episode.info for episode in result.episodes] == [
        {"a": 3, "b": 1.5, "c": -1, "deep.d": 2, "size": 2},
        {"a": 10, "b": 2.5, "c": -1, "deep.d": 4, "size": 4},
    ]
    assert (result.metrics["metrics/a"], result.metrics["metrics/size"]) == (6.5, 3)


@every_kind
def test_our_cap_ends_an_episode_and_it_is_still_scored(kind):
    result = evaluate(zeros, kinds(lengths=(7, 99))[kind](), num_episodes=4, max_episode_steps=7)
    assert [(each.length, each.ended) for each in result.episodes] == [(7, "terminated"), (7, "capped")] * 2
    assert (result.metrics["capped_rate"], result.metrics["avg_reward"]) == (0.5, 7)


@pytest.mark.parametrize("kind", [kind for kind in kinds() if kind != "tensor"])
def test_filler_and_the_next_episodes_info_never_enter_a_mean(kind):
    def info(t, length):
        return {"metrics": {"bonus": 8.0}, "cost": 8.0} if t == length == 3 else {}

    env = kinds(lengths=(3, 2, 3, 3), info=info, reset_info={"cost": 100.0})[kind]()
    metrics = evaluate(zeros, env, num_episodes=4, info_keys=["cost"]).metrics
    assert (metrics["metrics/bonus"], metrics["metrics/cost"]) == (8, 8)


def test_an_env_that_speaks_up_only_on_success_does_not_score_full_marks():
    env = partial(Corridor, (2, 3, 3, 3), lambda t, length: {"success": True} if t == length == 2 else {})
    result = evaluate(zeros, env, num_episodes=4)
    assert result.metrics["success_rate"] == 0.25
    assert [episode.success for episode in result.episodes] == [True, None, None, None]


def test_success_is_absent_when_the_env_reports_none():
    assert not [name for name in evaluate(zeros, Corridor).metrics if "success" in name]


def test_the_metrics_give_the_spread_of_returns():
    result = evaluate(zeros, partial(Corridor, (1, 2, 4, 9)), num_episodes=4)
    expected = {
        "avg_reward": 4,
        "min_reward": 1,
        "max_reward": 9,
        "iqm_reward": 3,
        "std_reward": 9.5**0.5,
        "num_episodes": 4,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert all(type(value) is float for value in result.metrics.values())
    assert str(result).startswith("return 4 (95% interval")


@pytest.mark.parametrize("batched", [False, True])
def test_returns_are_summed_in_float64(batched):
    class Tenths(Corridor):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.float32(2**24 if self.t == 1 else 1), *rest

    assert evaluate(zeros, Opaque(sync(Tenths)) if batched else Tenths, num_episodes=1).returns[0] == 2**24 + 2


def test_an_endless_episode_ends_at_the_fallback_cap():
    (episode,) = evaluate(zeros, partial(Corridor, (math.inf,)), num_episodes=1, skip_checks=["cap"]).episodes
    assert (episode.length, episode.ended) == (30_000, "capped")


@pytest.mark.parametrize(
    ("cap", "expected"), [(None, (5, "truncated")), (9, (5, "truncated")), (5, (5, "truncated")), (4, (4, "capped"))]
)
def test_a_time_limit_outside_the_statistics_wrapper_ends_the_episode_and_is_never_lifted(cap, expected):
    result = evaluate(zeros, lambda: TimeLimit(RecordEpisodeStatistics(Corridor((99,))), 5), max_episode_steps=cap)
    assert {(episode.length, episode.ended) for episode in result.episodes} == {expected}


def test_a_finished_env_is_never_stepped_and_the_policy_is_called_once_for_each_batch():
    envs, spy = sync(partial(Corridor, (1, 20, 5, 2)), 4), Spy()
    evaluate(lambda observations: spy(len(observations)) or zeros(observations), envs, num_episodes=4)
    batches = spy.seen
    assert [env.total_steps for env in envs.envs] == [1, 20, 5, 2]
    assert batches == [4] * (3 + 20) + [8] * 6  # Three trial calls before, and six on later observations.


def test_every_policy_meets_the_same_start_states():
    def starts(policy):
        seen = {}

        class Starts(gym.Wrapper):
            def reset(self, *, seed=None, options=None):
                seen[seed] = self.env.reset(seed=seed)[0].tolist()
                return self.env.reset(seed=seed)

        evaluate(policy, lambda: Starts(gym.make("CartPole-v1")), num_episodes=9, num_envs=2)
        return seen

    assert starts(zeros) == starts(lambda obs: (obs[:, 2] + obs[:, 3] > 0).long())
    assert sorted(starts(zeros)) == list(range(SEED, SEED + 9))


@pytest.mark.parametrize("num_envs", [1, 3, 32])
@pytest.mark.parametrize("env", ["CartPole-v1", gym.spec("CartPole-v1"), "gymnasium.envs:CartPole-v1", " CartPole-v1 "])
def test_ids_and_specs_agree_with_a_plain_loop(env, num_envs):
    policy = mlp(4, 2)
    expected = plain_loop(partial(gym.make, "CartPole-v1"), lambda obs: int(policy(torch.tensor(obs)).argmax()), 7)
    assert records(evaluate(policy, env, num_episodes=7, num_envs=num_envs)) == expected


@pytest.mark.parametrize("path", ["tests.fakes.Corridor", "tests.fakes:Corridor"])
def test_a_factory_can_be_named_by_its_import_path(path):
    assert records(evaluate(zeros, path, env_kwargs={"lengths": (4,)}, num_episodes=1)) == [(4, 4)]


def test_gymnasiums_native_vector_env_is_played_in_seeded_rounds():
    def first_lengths(seed):
        env, lengths = gym.make_vec("CartPole-v1", 3), np.zeros(3, int)
        env.reset(seed=seed)
        for step in range(1, 30):
            lengths[(lengths == 0) & env.step(np.zeros(3, int))[2]] = step
        return lengths.tolist()

    result = evaluate(zeros, lambda num_envs: gym.make_vec("CartPole-v1", num_envs), num_episodes=5, num_envs=3)
    assert result.lengths.tolist() == (first_lengths(SEED) + first_lengths(SEED + 3))[:5]


def test_a_factory_is_given_the_parameters_that_it_names():
    given = []

    def make(num_envs, seed, render_mode, length):
        given.append((num_envs, seed, render_mode, length))
        return sync(partial(Corridor, (length,)), num_envs)

    evaluate(zeros, make, num_envs=3, seed=7, env_kwargs={"length": 2})
    assert given == [(3, 7, None, 2)]


def test_a_factory_may_return_a_thunk():
    assert evaluate(zeros, lambda: lambda: Corridor()).metrics["avg_length"] == 3


def test_what_we_build_we_close_and_what_we_are_given_stays_open():
    built, given = [], sync(Corridor)
    with Evaluator(lambda: built.append(Corridor()) or built[-1], num_episodes=9, num_envs=4) as evaluator:
        evaluator.evaluate(zeros)
        kept = [env for env in built if not env.closed]
        evaluator.evaluate(zeros)
        assert (len(kept), [env for env in built if not env.closed]) == (4, kept)
    evaluate(zeros, given)
    assert all(env.closed for env in built)
    assert not given.closed
    assert not any(env.closed for env in given.envs)


class Remembers(Corridor):
    """Pays more for each step that it has ever taken."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.total_steps), *rest


@pytest.mark.parametrize("make", [Remembers, lambda: sync(Remembers)])
def test_an_env_that_carries_state_across_resets_is_built_afresh(make):
    with Evaluator(make, num_episodes=7, num_envs=2) as evaluator:
        assert [evaluator.evaluate(zeros).returns.tolist() for _ in range(2)] == [[6] * 7] * 2


@pytest.mark.parametrize("vector", [None, "sync", "async"])
def test_bipedal_walker_gives_the_same_returns_twice(vector):
    pytest.importorskip("Box2D")
    env = partial(gym.make_vec, "BipedalWalker-v3", 3, vector) if vector else "BipedalWalker-v3"
    policy = mlp(24, 4)
    with Evaluator(env, num_episodes=6, num_envs=3, max_episode_steps=150) as evaluator:
        assert records(evaluator.evaluate(policy)) == records(evaluator.evaluate(policy))


class SeededAtBirth(Corridor):
    def __init__(self, seed=None):
        super().__init__()
        self.generator = random.Random(seed)

    def reset(self, *, seed=None, options=None):
        self.lengths = (self.generator.randrange(1, 1000),)
        return super().reset(seed=0)


@pytest.mark.parametrize(
    "make",
    [
        SeededAtBirth,
        lambda num_envs, seed: gym.vector.SyncVectorEnv(
            [partial(SeededAtBirth, seed + row) for row in range(num_envs)]
        ),
    ],
)
def test_an_env_that_ignores_its_reset_seed_is_rebuilt_when_its_factory_takes_one(make):
    expected = [random.Random(SEED + index).randrange(1, 1000) for index in range(5)]
    with Evaluator(make, num_episodes=5, num_envs=2) as evaluator, warnings.catch_warnings(action="error"):
        assert [evaluator.evaluate(zeros).lengths.tolist() for _ in range(2)] == [expected] * 2


def test_a_factorys_seed_that_shapes_the_env_for_good_follows_the_episode():
    with Evaluator(lambda seed: Corridor((1 + seed % 7,)), num_episodes=7, num_envs=2, seed=0) as evaluator:
        assert [evaluator.evaluate(zeros).lengths.tolist() for _ in range(2)] == [[1, 2, 3, 4, 5, 6, 7]] * 2


@pytest.mark.parametrize("env", [lambda: SeededAtBirth(), SeededAtBirth(), lambda: Opaque(sync(SeededAtBirth))])
def test_an_env_whose_starts_cannot_be_seeded_is_pointed_out_once(env):
    # Two episodes would now and then be alike by chance, which is pointed out too.
    with Evaluator(env, num_episodes=4) as evaluator, pytest.warns(UserWarning, match="start states") as told:
        [evaluator.evaluate(zeros) for _ in range(3)]
    assert len(told) == 1


def test_an_env_that_draws_its_start_from_a_global_generator_follows_the_episodes_seed():
    class Global(Corridor):
        def reset(self, *, seed=None, options=None):
            self.lengths = (np.random.randint(1, 30),)
            return super().reset(seed=0)

    expected = [np.random.RandomState(SEED + index).randint(1, 30) for index in range(6)]
    assert evaluate(zeros, Global, num_episodes=6, num_envs=2).lengths.tolist() == expected


def test_a_wrappers_partial_resets_are_off_while_we_play():
    class ResetsRows(gym.vector.VectorEnv):
        def __init__(self):
            self._env, self.auto_reset, self.num_envs = TensorCorridor(2, (1, 4)), True, 2

        def reset(self, *, seed=None, options=None):
            return self._env.reset(seed=seed, options=options)

        def step(self, actions):
            result = self._env.step(actions)
            if self.auto_reset and result[2].any():
                self._env.reset(options={"env_idx": result[2].nonzero()})
            return result

    env = ResetsRows()
    assert evaluate(zeros, env, num_episodes=4).lengths.tolist() == [1, 4, 1, 4]
    assert env.auto_reset


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_an_env_gets_no_partial_reset_unless_autoreset_is_disabled(mode):
    class WholeOnly(Opaque):
        def reset(self, *, seed=None, options=None):
            assert options is None
            return self.env.reset(seed=seed)

    assert evaluate(zeros, WholeOnly(sync(partial(Corridor, (1, 4)), 2, mode))).metrics["avg_length"] == 2.5


def test_on_step_sees_each_steps_info():
    seen = []
    evaluate(zeros, partial(Corridor, info=lambda t, _: {"t": t}), num_episodes=2, num_envs=1, on_step=seen.append)
    assert seen == [{"t": 1}, {"t": 2}, {"t": 3}] * 2
    seen.clear()
    evaluate(zeros, TensorCorridor(2, info=lambda t, _: {"t": t.tolist()}), num_episodes=2, on_step=seen.append)
    assert seen == [{"t": [1, 1]}, {"t": [2, 2]}, {"t": [3, 3]}]


class Breaks(Corridor):
    def __init__(self, reward):
        super().__init__((5,))
        self.reward = reward

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.reward() if self.seeds[-1] == SEED + 3 and self.t == 2 else reward, *rest


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_reward_names_its_episode_seed_and_step(bad, batched):
    make = partial(Breaks, lambda: bad)
    with pytest.raises(EvalError, match=r"non-finite reward in episode 3 \(seed 1000003\), step 2"):
        evaluate(zeros, Opaque(sync(make)) if batched else make, num_envs=2)


@pytest.mark.parametrize(
    "env", [partial(Corridor, (4, 5)), Opaque(sync(partial(Corridor, (4, 5)))), TensorCorridor(2, (4, 5))]
)
def test_a_non_finite_score_is_not_hidden_by_the_argmax(env):
    def policy(obs):
        return torch.where((obs[:, :1] == 2) & (obs[:, 1:] == 5), math.nan, obs)

    with pytest.raises(EvalError, match=r"non-finite action in episode 1 \(seed 1000001\), step 3"):
        evaluate(policy, env)


def test_a_non_finite_action_never_reaches_the_env():
    with pytest.raises(EvalError, match=r"non-finite action in episode 0 \(seed 1000000\), step 1"):
        evaluate(lambda obs: obs / 0, Echo)


def test_an_envs_error_keeps_its_traceback_and_names_the_episode():
    with pytest.raises(EvalError, match=r"episode 3 \(seed 1000003\), step 2 raised ZeroDivisionError") as caught:
        evaluate(zeros, partial(Breaks, lambda: 1 / 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_misspelt_info_key_is_refused_and_a_rare_one_is_not():
    env = partial(Corridor, info=lambda t, _: {"distance": 1.0})
    with pytest.raises(EvalError, match="Did you mean 'distance'"):
        evaluate(zeros, env, info_keys=["distanse"])
    with pytest.warns(UserWarning, match="'crash', but no episode"):
        assert "metrics/crash" not in evaluate(zeros, env, info_keys=["crash"]).metrics


def test_a_total_that_some_episodes_never_report_is_zero_for_them():
    env = partial(Corridor, (1, 3), lambda t, _: {"crash": 1} if t > 1 else {})
    assert evaluate(zeros, env, info_keys={"crash": "sum"}).metrics["metrics/crash"] == 1


def test_a_factory_that_returns_one_env_twice_is_refused():
    env = Corridor()
    with pytest.raises(EvalError, match="same env twice"):
        evaluate(zeros, lambda: env)
