"""Us beside SB3, TorchRL and a lean lockstep loop, each in the fastest of its configurations."""

import multiprocessing
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensordict.nn import TensorDictModule
from torchrl.collectors import Evaluator as TorchRLEvaluator
from torchrl.envs import GymWrapper

from benchmarks.policies import trained
from benchmarks.timing import in_turns, ms, ratio, with_threads
from rl_eval_callback import Evaluator
from rl_eval_callback.settings import Settings, usable_cores

TASKS = {"CartPole-v1": 64, "Hopper-v5": 32, "HalfCheetah-v5": 16}
SEED = Settings.seed


def maker(env_id):
    return partial(gym.make, env_id, disable_env_checker=True)


def acting(actor, normalizer, discrete):
    if discrete:
        return lambda obs: actor(normalizer(obs.float())).argmax(-1)
    return lambda obs: actor(normalizer(obs.float()))


@torch.no_grad()
def lockstep(envs, act, episodes):
    """Each row's first episode, in rounds, with no checks and no metrics but the return."""
    returns = []
    for first in range(0, episodes, envs.num_envs):
        obs, _ = envs.reset(seed=SEED + first)
        total, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        while playing.any():
            obs, reward, terminated, truncated, _ = envs.step(act(obs))
            total += reward * playing
            playing &= ~(terminated | truncated)
        returns += total.tolist()
    return np.mean(returns[:episodes])


def on_arrays(act):
    return lambda obs: act(torch.from_numpy(obs)).numpy()


def sb3(envs, act, episodes):
    class Model:  # Leaner than any of SB3's own policies.
        @torch.no_grad()
        def predict(self, observation, state=None, episode_start=None, deterministic=True):
            return act(observation), None

    envs.seed(SEED)
    return evaluate_policy(Model(), envs, episodes, warn=False)[0]


def torchrl(make, rows, act, episodes, stack):
    env = GymWrapper(
        gym.vector.SyncVectorEnv([make] * rows, autoreset_mode="SameStep"), categorical_action_encoding=True
    )
    policy = TensorDictModule(act, ["observation"], ["action"])
    limit = make().spec.max_episode_steps
    evaluator = TorchRLEvaluator(env, policy, num_trajectories=episodes, max_steps=limit, episode_sampling="per_env")
    stack.callback(evaluator.shutdown)
    return lambda: evaluator.evaluate()["eval/reward"]


@torch.no_grad()
def scripts_of(make, act, episodes):
    """Each episode's actions."""
    env, scripts = make(), []
    for index in range(episodes):
        obs, done, script = env.reset(seed=SEED + index)[0], False, []
        while not done:
            script.append(act(obs[None])[0])
            obs, _, terminated, truncated, _ = env.step(script[-1])
            done = terminated or truncated
        scripts.append(script)
    return scripts


def replay(env, scripts, indices):
    """The env steps alone, on the bare env."""
    step = env.unwrapped.step
    for index in indices:
        env.reset(seed=SEED + index)
        for action in scripts[index]:
            step(action)


def replay_on_all_cores(env, scripts, stack):
    """A function that shares the replay among processes. Cores that share a cache or a host do not add up."""
    cores, pipes = usable_cores(), []

    def serve(pipe, core):
        while pipe.recv():
            pipe.send(replay(env, scripts, range(core, len(scripts), cores)))

    for core in range(cores):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(theirs, core)).start()
        stack.callback(ours.send, False)
        pipes.append(ours)

    def replay_together():
        for pipe in pipes:
            pipe.send(True)
        for pipe in pipes:
            pipe.recv()

    return replay_together


def configurations(make, act, episodes, stack):
    """Every way that we know to run each peer."""
    arrays = on_arrays(act)
    found = {"SB3": {}, "TorchRL": {}, "lockstep": {}}
    for rows in (episodes, episodes // 2, episodes // 4):
        dummy = stack.enter_context(closing(DummyVecEnv([make] * rows)))
        found["SB3"][f"DummyVecEnv({rows})"] = partial(sb3, dummy, arrays, episodes)
        found["TorchRL"][f"{rows} rows"] = torchrl(make, rows, act, episodes, stack)
        envs = stack.enter_context(closing(gym.vector.SyncVectorEnv([make] * rows, copy=False)))
        found["lockstep"][f"{rows} rows"] = partial(lockstep, envs, arrays, episodes)
    subprocesses = stack.enter_context(closing(SubprocVecEnv([make] * 8, "fork")))
    found["SB3"]["SubprocVecEnv(8)"] = partial(sb3, subprocesses, arrays, episodes)
    return found


def fastest(peer, options):
    """Each option runs once on each thread count, and the three quickest run twice more."""
    threaded = {
        f"{peer}, {name}, {threads} thread(s)": partial(with_threads, threads, option)
        for name, option in options.items()
        for threads in {1, usable_cores()}
    }
    tried = in_turns(threaded, 1, warm_up=0)
    again = in_turns({name: threaded[name] for name in sorted(tried, key=tried.get)[:3]}, 2, warm_up=0)
    name = min(again, key=lambda each: min(*again[each], *tried[each]))
    return name, threaded[name]


def compare(env_id, episodes, rounds):
    make, (actor, normalizer), cores = maker(env_id), trained(env_id), usable_cores()
    act = acting(actor, normalizer, isinstance(make().action_space, gym.spaces.Discrete))
    with ExitStack() as stack:
        peers = dict(fastest(*each) for each in configurations(make, act, episodes, stack).items())
        contenders = dict(peers)
        for workers in (0, cores):
            evaluator = stack.enter_context(
                Evaluator(env_id, clip_actions=False, num_episodes=episodes, num_workers=workers)
            )
            contenders[f"ours, num_workers={workers}"] = lambda e=evaluator: e.evaluate(actor, normalizer).metrics[
                "avg_reward"
            ]
        scripts = scripts_of(make, on_arrays(act), episodes)
        steps = sum(map(len, scripts))
        contenders["env steps alone"] = partial(replay, make(), scripts, range(episodes))
        contenders[f"env steps alone, in {cores} processes"] = replay_on_all_cores(make(), scripts, stack)
        scores = {name: contender() for name, contender in contenders.items()}
        seconds = in_turns(contenders, rounds, warm_up=1)
        best = seconds[min(peers, key=lambda name: ms(seconds[name]))]
        print(f"\n{env_id}, {episodes} episodes, {steps:,} env steps")
        for name, each in seconds.items():
            score = scores.get(name)
            shown = "" if score is None else f"  return {score:.1f}"
            print(f"  {name:42} {ms(each):7.0f} ms  {ratio(best, each):5.2f}x the fastest peer{shown}")


def run(rounds):
    for env_id, episodes in TASKS.items():
        compare(env_id, episodes, rounds)
