"""Each program of docs/recipes.md is run as it stands there, and held to a plain loop or a hand-worked answer."""

import json
import re
import runpy
import shlex
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pandas.util._decorators
import pettingzoo
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from mpe2 import simple_spread_v4

from rl_eval_callback import Evaluator, RLEvalCallback, cli, evaluate
from tests.fakes import SEED, plain_loop, records
from tests.processes import ROOT

PAGE = (ROOT / "docs/recipes.md").read_text()
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
TESTED = set()


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def blocks_under(heading):
    (section,) = (each for each in PAGE.split("\n## ") if each.startswith(heading))
    return blocks(section)


def recipe(heading):
    """Marks the test whose `run` runs the section with this heading."""
    TESTED.add(heading)
    return pytest.mark.parametrize("heading", [heading], ids=[heading])


@pytest.fixture
def run(heading, written, capsys):
    """Runs a recipe's blocks in order. Gives the program's variables, and what the last block printed."""
    waiting = blocks_under(heading)

    def run():
        variables = {}
        while waiting:
            language, code = waiting.pop(0)
            capsys.readouterr()
            if language == "bash":
                run_command(code, capsys)
            else:
                name = re.match(r"# (\w+\.py)\n", code)
                (script := Path(name[1] if name else "recipe.py")).write_text(code)
                variables = runpy.run_path(str(script), run_name="__main__")
        return variables, capsys.readouterr().out

    yield run
    assert not waiting


def run_command(line, capsys):
    command, _, target = line.partition(">")
    program, *arguments = shlex.split(command)
    assert program == "rl-eval"
    assert cli.main(arguments) == 0
    if target:
        Path(target.strip()).write_text(capsys.readouterr().out)


def test_every_block_of_the_page_is_run():
    assert sorted(block for heading in TESTED for block in blocks_under(heading)) == sorted(blocks(PAGE))
    assert PAGE.count("```") == 2 * len(blocks(PAGE))


def team_loop(game, policy, episodes):
    """(return, length) of each game, and how many agents were seen to play together."""
    found, team_sizes = [], set()
    for index in range(episodes):
        observations, total, length = game.reset(seed=SEED + index)[0], 0.0, 0
        while game.agents:
            actions = {agent: int(policy(torch.tensor(observations[agent]).float()).argmax()) for agent in game.agents}
            observations, rewards, *_ = game.step(actions)
            team_sizes.add(len(actions))
            total, length = total + sum(rewards.values()), length + 1
        found.append((pytest.approx(total), length))
    return found, team_sizes


@recipe("Score a team")
def test_a_teams_episode_is_the_whole_game(run):
    program, _ = run()
    assert records(program["result"]) == team_loop(simple_spread_v4.parallel_env(), program["policy"], 8)[0]
    assert {episode.ended for episode in program["result"].episodes} == {"truncated"}


@recipe("Score a team")
def test_a_teams_game_goes_on_when_an_agent_has_left(run):
    def make_game():
        return pettingzoo.make("parallel", "butterfly/knights_archers_zombies-v11", spawn_delay=2)

    def advance_or_attack(obs):
        return torch.nn.functional.one_hot((obs.abs().sum((-2, -1)) * 7).long() % 2 * 4, 6).float()

    whole_game = run()[0]["WholeGame"]
    result = evaluate(advance_or_attack, lambda: whole_game(make_game()), num_episodes=2)
    expected, team_sizes = team_loop(make_game(), advance_or_attack, 2)
    assert records(result) == expected
    assert team_sizes == {2, 3, 4}
    assert {episode.ended for episode in result.episodes} == {"terminated"}


def tic_tac_toe(player, opponent, seed):
    """The player's reward, by PettingZoo's own loop. A mover is a network, or None for random moves."""
    game, rng = pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(seed)
    game.reset()
    opening = rng.integers(2, 4)
    side = game.agents[opening % 2]
    for turn, agent in enumerate(game.agent_iter()):
        seen, reward, over, *_ = game.last()
        mover, free = player if agent == side else opponent, np.flatnonzero(seen["action_mask"])
        if over and agent == side:
            return reward
        if over:
            game.step(None)
        elif turn < opening or mover is None:
            game.step(rng.choice(free))
        else:
            game.step(free[mover(torch.tensor(seen["observation"]).float().flatten())[free].argmax()])
    raise AssertionError("The game did not end.")


def games(player, opponent):
    return [tic_tac_toe(player, opponent, SEED + index) for index in range(16)]


@recipe("Count wins")
def test_wins_draws_and_losses_are_counted_for_each_opponent(run):
    program, _ = run()
    player, earlier = program["player"].net, torch.nn.Linear(18, 9)
    weights = torch.load("earlier.ckpt")["state_dict"]
    earlier.load_state_dict({"weight": weights["net.weight"], "bias": weights["net.bias"]})
    opponents = {"random": None, "first_free": lambda board: -torch.arange(9), "earlier": earlier}
    expected = {name: games(player, opponent) for name, opponent in opponents.items()}
    everyone = [reward for rewards in expected.values() for reward in rewards]
    assert program["evaluation"].result.returns.tolist() == everyone
    assert set(everyone) == {1, 0, -1}
    logged = program["trainer"].callback_metrics
    for outcome, reward in {"win": 1, "draw": 0, "loss": -1}.items():
        assert logged[f"eval/metrics/{outcome}"] == pytest.approx(everyone.count(reward) / 48)
        for name, rewards in expected.items():
            assert logged[f"eval/{name}/metrics/{outcome}"] == rewards.count(reward) / 16

    with Evaluator(program["Versus"], env_kwargs={"opponent": "earlier.ckpt"}, num_episodes=16) as evaluator:
        assert evaluator.evaluate(program["player"]).returns.tolist() == expected["earlier"]
        program["trainer"].save_checkpoint("earlier.ckpt")
        assert evaluator.evaluate(program["player"]).returns.tolist() == games(player, player) != expected["earlier"]


def chain_loop(seed, start, goals):
    """The tasks solved and the actions played, with a loop for each task, as CALVIN has it."""
    env, actions = gym.make("gymnasium_robotics:PointMaze_UMaze-v3").unwrapped, []
    observation, _ = env.reset(seed=seed, options={"reset_cell": start})
    for solved, cell in enumerate(goals):
        goal, push = env.maze.cell_rowcol_to_xy(cell), 0
        for _ in range(80):
            position, speed = np.split(observation["observation"], 2)
            push = 0.5 * push + 2 * (goal - position) - speed / 2
            actions.append(push.clip(-1, 1))
            observation = env.step(actions[-1])[0]
            if np.linalg.norm(observation["achieved_goal"] - goal) <= 0.45:
                break
        else:
            return solved, actions
    return len(goals), actions


@recipe("Play a chain")
def test_a_chain_advances_on_success_and_ends_at_the_first_failure(run):
    program, _ = run()
    result, chains = program["result"], program["chains"]
    expected = [chain_loop(SEED + index, **chain) for index, chain in enumerate(chains)]
    assert records(result) == [(solved, len(actions)) for solved, actions in expected]
    assert result.returns.tolist() == [3, 2, 1]  # A wall lies between (1, 1) and (3, 1).
    assert [result.metrics[f"metrics/{n}_in_a_row"] for n in (1, 2, 3)] == pytest.approx([1, 2 / 3, 1 / 3])
    assert result.metrics["success_rate"] == pytest.approx(1 / 3)

    # Only the actions show whether the memory was cleared between tasks.
    again = evaluate(program["Steering"](), program["make_env"], reset_options=chains, batched=False, trajectories=True)
    for steps, (_, actions) in zip(again.trajectories, expected, strict=True):
        np.testing.assert_allclose(steps["action"], actions, atol=1e-4)


def recurrent_loop(agent, episodes):
    """As CleanRL's training does it: one state for all episodes, which `done` blanks."""
    env, found, state = gym.make("CartPole-v1"), [], (torch.ones(1, 1, 16), torch.ones(1, 1, 16))
    for index in range(episodes):
        observation, length, done = env.reset(seed=SEED + index)[0], 0, False
        while not done:
            hidden, state = agent.get_states(torch.tensor(observation)[None], state, torch.tensor([float(not length)]))
            observation, _, terminated, truncated, _ = env.step(agent.actor(hidden).argmax().item())
            length, done = length + 1, terminated or truncated
        found.append((length, length))
    return found


class RecurrentTraining(L.LightningModule):
    def __init__(self, agent):
        super().__init__()
        self.agent, self.envs = agent, gym.make_vec("CartPole-v1", 4, "sync")
        self.obs, self.done = self.envs.reset(seed=0)[0], torch.zeros(4)
        self.state = torch.zeros(1, 4, 16), torch.zeros(1, 4, 16)

    def training_step(self, batch):
        hidden, state = self.agent.get_states(torch.tensor(self.obs), self.state, self.done)
        choice = torch.distributions.Categorical(logits=self.agent.actor(hidden))
        self.obs, _, terminated, truncated, _ = self.envs.step((action := choice.sample()).numpy())
        self.state, self.done = tuple(each.detach() for each in state), torch.tensor(terminated | truncated).float()
        return (choice.log_prob(action) * self.done).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@recipe("Score a recurrent policy")
def test_a_recurrent_policy_starts_each_episode_with_a_blank_state(run):
    program, _ = run()
    agent = program["agent"]
    assert records(program["result"]) == recurrent_loop(agent, 32)

    with torch.no_grad():  # Untrained, it always pushes one way, whatever it remembers.
        for name, parameter in agent.named_parameters():
            parameter.mul_(0 if "bias" in name else 5)
    evaluation = RLEvalCallback("CartPole-v1", policy="agent.act", num_episodes=10, num_envs=4)
    L.Trainer(max_steps=25, callbacks=[evaluation], **QUIET).fit(RecurrentTraining(agent), range(25))
    forgetful = evaluate(lambda obs: agent.act(obs, None)[0], "CartPole-v1", num_episodes=10)
    assert records(evaluation.result) == recurrent_loop(agent, 10) != records(forgetful)


@recipe("Report PushT")
def test_the_command_repeats_pushts_highest_step_reward(run, capsys):
    program, table = run()
    best = program["best"]
    pusher, highest = program["Pusher"].load_from_checkpoint(best.best_model_path), []
    for index in range(4):
        env, rewards, done = gym.make("gym_pusht:gym_pusht/PushT-v0"), [], False
        observation, _ = env.reset(seed=SEED + index)
        while not done:
            # In the evaluation's row of a batch of four, since contacts magnify another rounding.
            action = pusher(torch.tensor(observation).float().repeat(4, 1))[index].detach().numpy()
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards, done = [*rewards, reward], terminated or truncated
        highest.append(max(rewards))
    score = best.best_model_score.item()
    assert score == pytest.approx(np.mean(highest))
    assert score > 0.1
    assert f" {score:.4g} " in table, table

    run_command(blocks_under("Report PushT")[1][1].strip() + " --json > scores.jsonl", capsys)
    again = json.loads(Path("scores.jsonl").read_text())
    # PushT adds up the areas of a set of shapes, so the last bit of a reward differs from one env to the next.
    assert again["metrics"]["metrics/highest_reward"] == pytest.approx(score, abs=1e-12)
    assert [episode["info"]["highest_reward"] for episode in again["episodes"]] == pytest.approx(highest)


class Learner(L.LightningModule):
    """Each step of training moves its weights a long way."""

    def __init__(self, env):
        super().__init__()
        env = gym.make(env)
        self.net = torch.nn.Linear(env.observation_space.shape[0], env.action_space.n, bias=False)

    def forward(self, obs):
        return self.net(obs).argmax(-1)

    def training_step(self, batch):
        return (self.net.weight * torch.randn_like(self.net.weight)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def train(env, folder, steps=1, ckpt_path=None):
    """Gives the final return, by a plain loop."""
    learner, evaluation = Learner(env), RLEvalCallback(env, num_episodes=1, max_episode_steps=150)
    trainer = L.Trainer(max_steps=steps, callbacks=[evaluation, ModelCheckpoint(folder, save_last=True)], **QUIET)
    trainer.fit(learner, range(steps), ckpt_path=ckpt_path)
    return plain_loop(lambda: gym.make(env), lambda obs: learner(torch.tensor(obs)).item(), 1, cap=150)[0][0]


@pytest.fixture
def importable_rliable(monkeypatch):
    """rliable needs arch 7, which puts this decorator on one of its plots in a way that pandas 3 refuses."""
    import statsmodels.api  # noqa: F401 (before the patch, since it uses the decorator too)

    with monkeypatch.context() as patch:
        patch.setattr(pandas.util._decorators, "deprecate_kwarg", lambda *_, **__: lambda function: function)
        import arch  # noqa: F401


@recipe("Compare algorithms")
@pytest.mark.usefixtures("importable_rliable")
@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:The dirpath has changed")
def test_rliable_gets_each_runs_final_score(run):
    train("CartPole-v1", "runs/ppo/CartPole-v1/seed0")  # A later fit replaces it.
    train("Acrobot-v1", "runs/dqn/Acrobot-v1/preempted")
    expected = {}
    for path in ("runs/ppo", "runs/dqn"):
        cartpole = [train("CartPole-v1", f"{path}/CartPole-v1/seed{seed}") / 500 for seed in range(2)]
        resumed = "runs/dqn/Acrobot-v1/preempted/last.ckpt" if path == "runs/dqn" else None
        acrobot = [train("Acrobot-v1", f"{path}/Acrobot-v1/seed0", 2, resumed)]
        acrobot.append(train("Acrobot-v1", f"{path}/Acrobot-v1/seed1"))
        expected[path] = np.column_stack([cartpole, 1 + np.array(acrobot) / 500])

    program, _ = run()
    assert program["scores"].keys() == expected.keys()
    for path, scores in expected.items():
        np.testing.assert_allclose(np.sort(program["scores"][path], axis=0), np.sort(scores, axis=0))
        assert program["iqm"][path] == pytest.approx(np.sort(scores, axis=None)[1:3].mean())
        # Acrobot scores above CartPole. With two runs, the bootstrap often draws the worst, or the best, of both.
        assert program["intervals"][path].ravel() == pytest.approx([scores.min(0).mean(), scores.max(0).mean()])
