"""Task suites, `reset_options` and `keep_envs`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import Actor, Episode, EvalError, Evaluator, evaluate
from rl_eval_callback.rollout.metrics import summarize
from tests.fakes import Corridor, Echo, Opaque, Spy, identity, mlp, records, sync, zeros
from tests.training import Climber, callback, fit, weight_in


def wins_if_short(t, length):
    return {"success": length < 4, "metrics": {"length": length}}


SUITE = {
    "short": partial(Corridor, (2, 3), wins_if_short),
    "long": {"env": partial(Corridor, (3, 9, 9, 9), wins_if_short), "num_episodes": 4},
}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_tasks_weigh_the_same_however_many_episodes_they_have(num_workers):
    result = evaluate(zeros, tasks=SUITE, num_episodes=2, seed=0, num_workers=num_workers)
    assert [(each.task, each.index, each.seed, each.reward) for each in result.episodes] == [
        *[("short", 0, 0, 2), ("short", 1, 1, 3)],
        *[("long", 0, 0, 3), ("long", 1, 1, 9), ("long", 2, 2, 9), ("long", 3, 3, 9)],
    ]
    expected = {
        "short/avg_reward": 2.5,
        "long/avg_reward": 7.5,
        "avg_reward": 5,
        "min_task_reward": 2.5,
        "short/success_rate": 1,
        "long/success_once": 0.25,
        "success_rate": 0.625,
        "min_task_success_rate": 0.25,
        "long/avg_length": 7.5,
        "long/metrics/length": 7.5,
        "metrics/length": 5,
        "num_episodes": 6,
        "iqm_reward": 4.5,
        "std_reward": (9 / 4 + 4 * 3 / 8 + 16 * 3 / 8) ** 0.5,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)


def test_a_task_scores_as_it_would_alone():
    policy, tasks = mlp(3, 1), {"moon": {"env_kwargs": {"g": 1.6}, "max_episode_steps": 20}, "earth": {}}
    suite = records(evaluate(policy, "Pendulum-v1", tasks=tasks, num_episodes=3))
    moon = evaluate(policy, "Pendulum-v1", env_kwargs={"g": 1.6}, max_episode_steps=20, num_episodes=3)
    np.testing.assert_allclose(suite, records(moon) + records(evaluate(policy, "Pendulum-v1", num_episodes=3)), 1e-5)


def test_small_tasks_share_a_batch_in_which_no_bit_depends_on_who_plays_them():
    net, spy = mlp(3, 1), Spy()
    tasks = {f"g={g}": {"env_kwargs": {"g": g}, "max_episode_steps": 5 * g} for g in range(1, 8)}
    play = partial(evaluate, env="Pendulum-v1", tasks=tasks, num_episodes=5)
    result = play(lambda obs: spy(len(obs)) or net(obs))
    assert (spy.seen.count(30), spy.seen.count(5)) == (2 + 30, 2 + 35)  # Two trial calls each on the whole batch.
    assert [(each.length, each.ended) for each in result.episodes[::5]] == [(5 * g, "capped") for g in range(1, 8)]
    assert result.episodes == play(net, num_workers=2).episodes
    assert result.episodes == play(net, num_workers=2, policy_in_workers=False).episodes


def test_tasks_that_do_not_stack_are_played_apart():
    def widest(obs):
        return zeros(obs) if obs.shape[1] == 2 else obs

    tasks = {"a": Corridor, "b": partial(Echo, 2.0), "c": lambda: Opaque(sync(Corridor)), "d": partial(Echo, 4.0)}
    with Evaluator(tasks=tasks, num_episodes=2) as evaluator:
        assert [evaluator.evaluate(widest).returns.tolist() for _ in range(2)] == [[3, 3, 2, 2, 3, 3, 4, 4]] * 2


def test_a_suite_of_repeated_episodes_has_no_intervals():
    with pytest.warns(UserWarning, match="same observations"):
        metrics = evaluate(identity, tasks={"a": Echo, "b": partial(Echo, 3.0)}, num_episodes=3).metrics
    assert (metrics["avg_reward"], "avg_reward_ci_low" in metrics) == (2, False)


def test_a_task_keeps_the_shared_keywords_that_it_does_not_override():
    tasks = {"a": {"env_kwargs": {"value": 2.0}}, "b": None}
    assert evaluate(identity, Echo, env_kwargs={"length": 3}, tasks=tasks, num_episodes=1).returns.tolist() == [6, 3]


def test_a_task_that_never_reports_success_has_failed():
    tasks = {"won": partial(Corridor, (2, 3), lambda *_: {"success": True}), "silent": partial(Corridor, (2, 3))}
    assert evaluate(zeros, tasks=tasks).metrics["success_rate"] == 0.5


def test_an_actor_is_told_each_rows_task():
    class ByName(Actor):
        def act(self, step):
            return torch.tensor([[float(len(name))] for name in step.task])

    assert evaluate(ByName(), Echo, tasks={"ab": {}, "abcde": {}}, num_episodes=1).returns.tolist() == [2, 5]


@pytest.mark.parametrize("shared_luck", [0.0, 0.9])
@pytest.mark.parametrize("counts", [[20] * 10, [10, 20, 30]])
def test_the_intervals_cover_the_mean_whether_or_not_tasks_share_their_luck(shared_luck, counts):
    generator, covered, trials = np.random.default_rng(0), np.zeros(2), 300
    offsets = np.linspace(-1, 1, len(counts))
    for _ in range(trials):
        luck, episodes = generator.normal(size=max(counts)), []
        for task, (count, offset) in enumerate(zip(counts, offsets, strict=True)):
            values = offset + shared_luck * luck[:count] + (1 - shared_luck**2) ** 0.5 * generator.normal(size=count)
            episodes += [Episode(i, i, x, 1, "terminated", x > 0, {}, x > 0, str(task)) for i, x in enumerate(values)]
        metrics = summarize(episodes)
        truths = {"avg_reward": 0, "success_rate": 0.5}
        covered += [metrics[f"{key}_ci_low"] <= truth <= metrics[f"{key}_ci_high"] for key, truth in truths.items()]
    assert (covered / trials > 0.92).all()
    assert covered[0] / trials < 0.99


class Goal(Echo):
    def reset(self, *, seed=None, options=None):
        self.value = options.pop("goal")
        return super().reset(seed=seed)


def tens(index):
    return {"goal": 10.0 * index}


@pytest.mark.parametrize(
    ("settings", "returns"),
    [
        ({"reset_options": {"goal": 3.0}, "num_episodes": 2}, [3, 3]),
        ({"reset_options": [{"goal": 1.0}, {"goal": 2.0}, {"goal": 4.0}]}, [1, 2, 4]),
        ({"reset_options": [{"goal": 1.0}, {"goal": 2.0}], "num_episodes": 5, "num_envs": 2}, [1, 2, 1, 2, 1]),
        ({"reset_options": lambda index: {"goal": index}, "num_episodes": 3, "num_workers": 2}, [0, 1, 2]),
        ({"reset_options": "tests.rollout.test_tasks:tens", "num_episodes": 3}, [0, 10, 20]),
        ({"tasks": {"a": {"reset_options": [{"goal": 1.0}]}, "b": {"reset_options": [tens(1), tens(2)]}}}, [1, 10, 20]),
    ],
)
def test_each_episode_gets_its_reset_options(settings, returns):
    with Evaluator(Goal, **settings) as evaluator:
        assert [evaluator.evaluate(identity).returns.tolist() for _ in range(2)] == [returns] * 2


def test_an_env_that_is_reset_as_a_whole_takes_one_dict():
    class Keeps(Echo):
        def reset(self, *, seed=None, options=None):
            self.value = (options or {}).get("goal", 0.0)
            return super().reset(seed=seed)

    def whole():
        return Opaque(sync(Keeps))

    assert evaluate(identity, whole, reset_options={"goal": 3.0}, num_episodes=3).returns.tolist() == [3, 3, 3]
    with pytest.raises(EvalError, match="reset as a whole, so `reset_options` must be one dict"):
        evaluate(identity, whole, reset_options=[{"goal": 3.0}])


@pytest.mark.parametrize("has_own_sequence", [False, True])
def test_without_keep_envs_at_most_num_envs_are_open_and_none_afterwards(has_own_sequence):
    open_envs, most = set(), [0]

    class Counted(Corridor):
        def __init__(self):
            super().__init__((2, 3, 4))
            open_envs.add(self)
            most[0] = max(most[0], len(open_envs))

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=len(self.seeds) if has_own_sequence else seed)

        def close(self):
            open_envs.discard(self)

    with Evaluator(Counted, tasks=dict.fromkeys("abc"), num_episodes=3, num_envs=2, seed=0, keep_envs=False) as each:
        for _ in range(2):
            assert (each.evaluate(zeros).returns.tolist(), len(open_envs), most) == ([2, 3, 4] * 3, 0, [2])


def test_monitors_can_watch_a_task_and_the_suite_is_introduced_once(caplog):
    tasks = {"up": {"env_kwargs": {"value": 1.0}}, "down": {"env_kwargs": {"value": -1.0}}}
    savers = [ModelCheckpoint(name, "best", monitor=f"eval/{name}/avg_reward", mode="max") for name in tasks]
    trainer = fit(Climber(eval_tasks=tasks), callback(every_n_steps=2), *savers, max_steps=5)
    assert (weight_in("up/best.ckpt"), weight_in("down/best.ckpt")) == (5, 0)
    assert trainer.logger.column("eval/min_task_reward") == [0, -2, -4, -5]
    assert caplog.text.count("RLEvalCallback logs") <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": {"a": {}}}, "task 'a' has no env"),
        ({"tasks": {"a": {"env": Echo, "num_epsiodes": 3}}}, r"tasks\['a'\].*'num_episodes'"),
        ({"tasks": {"a": "CartPole-v9"}}, "In the task 'a'.*CartPole-v9"),
        ({"tasks": {"metrics": Echo}}, "Rename it"),
        ({"tasks": 3}, "`tasks` must map names"),
        ({"tasks": {"a": Echo, "b": partial(gym.make, "CartPole-v1")}}, "In the task 'b'"),
        ({"env": Goal, "reset_options": "goal"}, "`reset_options` must be a dict"),
        ({"env": Goal, "reset_options": [1]}, r"`reset_options\[0\]` must be a mapping"),
        ({"env": Goal, "reset_options": lambda index: index}, r"`reset_options\(0\)` must give a dict"),
    ],
)
def test_a_wrong_value_is_named(settings, message):
    with pytest.raises(EvalError, match=message):
        evaluate(identity, **settings)


class PaysItsAction(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, clips, steps):
        self.clips, self.steps = clips, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.steps
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), min(action[0], 1.0) if self.clips else action[0], not self.left, False, {}


def too_far(obs):
    return torch.full_like(obs, 2)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_clipping_that_matters_in_any_task_of_a_shared_batch_is_refused(order, num_workers):
    tasks = [("clips", partial(PaysItsAction, True, 9)), ("does not", partial(PaysItsAction, False, 2))]
    with pytest.raises(EvalError, match="clipping them changes the score"):
        evaluate(too_far, tasks=dict(tasks[::order]), num_episodes=3, num_workers=num_workers)


@pytest.mark.filterwarnings("error:The policy's actions leave")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_clipping_that_matters_in_no_task_of_a_shared_batch_is_not_mentioned(num_workers):
    tasks = {str(steps): partial(PaysItsAction, True, steps) for steps in (2, 9)}
    result = evaluate(too_far, tasks=tasks, num_episodes=3, num_workers=num_workers)
    assert result.returns.tolist() == [2, 2, 2, 9, 9, 9]
