"""Decide whose reward is the score, by comparing the rewards at both ends of the wrapper stack.

Known normalizers and clippers never count. Of what remains, the innermost statistics wrapper decides. Without one, the
task is the registered env with its own wrappers, and the wrappers outside it must leave its reward alone.
"""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from rl_eval_callback.envs.layers import all_layers, layers, remote_envs, spec_of
from rl_eval_callback.envs.wrappers import is_statistics, keeps_reward, reshapes_reward
from rl_eval_callback.errors import Checks
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, patched

Transition = tuple[Any, Any, Any, Any, Any]
"""Observation, reward, terminated, truncated and info."""


class _ReachedTheGame(BaseException):
    pass


class Tap:
    """Records the rewards and the ending that one layer of an env gives, until the stack closes."""

    def __init__(self, layer: Env, stack: ExitStack) -> None:
        self._step = layer.step
        self.rewards: list[Any] = []
        self.done: Any = False
        self.ends_the_game = False
        stack.enter_context(patched(layer, "step", self._on_step))

    def take_rewards(self) -> list[Any]:
        rewards, self.rewards = self.rewards, []
        return rewards

    def _on_step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated, info = self._step(action)
        self.rewards.append(trees.copied(reward))  # Vector reward wrappers write in place.
        terminated = terminated | True if self.ends_the_game else terminated
        self.done = terminated, truncated
        return observation, reward, terminated, truncated, info


class RewardLayers:
    """One chain of wrappers, and the layer in it whose reward is the task's."""

    def __init__(self, env: Env, from_id: bool) -> None:
        self.layers = layers(env)
        classes = [type(layer) for layer in self.layers[:-1]]
        self._reshapers = [depth for depth in range(len(classes)) if self._reshapes(depth)]
        self._unknown = [
            depth
            for depth, cls in enumerate(classes)
            if depth not in self._reshapers and (not keeps_reward(cls) or "step" in vars(self.layers[depth]))
        ]
        statistics = [depth for depth, cls in enumerate(classes) if is_statistics(cls)]
        self.has_statistics = bool(statistics)
        self.depth = max(statistics, default=0)
        if not statistics and not from_id:
            self.depth = _depth_of_registered_env(self.layers)
        self.outside = [classes[depth].__name__ for depth in self._unknown if depth < self.depth]
        """The wrappers outside the task that may change its reward."""
        self.is_plain = not self._unknown
        self.is_reshaped = bool(self._reshapers)

    def switch_off_reshapers(self, stack: ExitStack) -> None:
        for depth in self._reshapers:
            stack.enter_context(patched(self.layers[depth], "step", _step_of(self.layers[depth + 1])))

    def refuse(self, checks: Checks, task_reward: float, outer_reward: float) -> None:
        checks.fail(
            "reward",
            f"The env pays {task_reward:.6g} where its wrappers ({', '.join(self.outside)}) pay {outer_reward:.6g}, "
            "and we cannot tell which is the task's reward. Put `gymnasium.wrappers.RecordEpisodeStatistics` at the "
            "level to score: outside wrappers that define the task, inside those that only shape it for training.",
        )

    def _reshapes(self, depth: int) -> bool:
        """Whether this layer reshapes reward for training. A `TransformReward` over a normalizer does too."""
        layer, beneath = self.layers[depth], self.layers[depth + 1 :]
        transforms = isinstance(layer, wrappers.TransformReward | wrappers.vector.TransformReward)
        normalizers = wrappers.NormalizeReward | wrappers.vector.NormalizeReward
        return reshapes_reward(type(layer)) or (transforms and any(isinstance(each, normalizers) for each in beneath))


class WholeEpisodes:
    """A single env as its task sees it: the task's reward, and one episode for a whole game of several lives."""

    def __init__(self, env: Env, wrappers: RewardLayers, checks: Checks, stack: ExitStack, used: bool) -> None:
        """`used` says whether the env has been played before, and so may be in the middle of a game."""
        self._env, self._wrappers, self._checks, self._used = env, wrappers, checks, used
        core = wrappers.layers[-1]
        self._game = Tap(core, stack)
        self._task: Tap | None = None
        if wrappers.outside:
            task = wrappers.layers[wrappers.depth]
            self._task = self._game if task is core else Tap(task, stack)
        self._reset_core = core.reset
        stack.enter_context(patched(core, "reset", self._on_reset))
        self._step, self._reset = env.step, env.reset
        self._is_asking = self._was_reset = self._resets_reach_game = False
        self._task_return = self._outer_return = 0.0
        self._started_with: dict[str, Any] = {}
        self.lives_lost = 0
        self.length: int | None = None
        """The statistics wrapper's count, which differs from ours under frame skipping."""

    def reset(self, **keywords: Any) -> Any:
        self.compare()
        self._started_with = keywords
        result = self._reset_from_outside()
        if not self._resets_reach_game and self._used:
            # A life-loss wrapper carries on with an unfinished game, so show it the end of that game first.
            with patched(self._game, "ends_the_game", True):
                self._step(copy.deepcopy(self._env.action_space).sample())
            result = self._reset_from_outside()
        self._used = self._resets_reach_game
        if self._task is not None and not self._wrappers.has_statistics:
            self._task.take_rewards()
        self.length = 0 if self._task is not None and self._wrappers.has_statistics else None
        return result

    def step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated, info = self._step(action)
        if self._task is not None and self.length is None:
            self._add_up(self._task.take_rewards(), reward)
        if terminated and not truncated and not self._game_is_over() and (next_life := self._start_next_life()):
            (observation, info), terminated = next_life, self._game_is_over()
            self.lives_lost += 1
            if self._task is not None and self.length is None:
                reward = reward + math.fsum(self._task.take_rewards())
        if self._task is not None and self.length is not None:
            rewards = self._task.take_rewards()
            reward, self.length = math.fsum(rewards), self.length + len(rewards)
        self._game.rewards.clear()
        return observation, reward, terminated, truncated, info

    def compare(self) -> None:
        """Report wrappers whose return differs from the task's. Call it between episodes, since some pay late."""
        task, outer, self._task_return, self._outer_return = self._task_return, self._outer_return, 0.0, 0.0
        if math.isfinite(task + outer) and not math.isclose(task, outer, rel_tol=1e-5, abs_tol=1e-6):
            self._wrappers.refuse(self._checks, task, outer)

    def _add_up(self, task_rewards: list[Any], outer_reward: Any) -> None:
        # A wrapper that makes a vector of rewards one number defines the task.
        if task_rewards and np.ndim(task_rewards[0]) == 0 and not isinstance(task_rewards[0], dict):
            self._task_return += math.fsum(task_rewards)
            self._outer_return += float(outer_reward)

    def _game_is_over(self) -> bool:
        return bool(self._game.done and any(self._game.done))

    def _reset_from_outside(self) -> Any:
        for tap in filter(None, (self._game, self._task)):
            tap.take_rewards()
        self._resets_reach_game, self._was_reset = False, False
        return self._reset_as_at_the_start()

    def _reset_as_at_the_start(self) -> Any:
        return self._reset(**copy.deepcopy(self._started_with))  # Some envs pop from their options.

    def _start_next_life(self) -> Any:
        """Reset the wrappers after one has ended the episode, and give the result if only a life was lost.

        If the reset would reach the game itself, it is stopped and undone, and this gives None.
        """
        if not self._resets_reach_game:  # The wrappers restart the task in a way of their own.
            return None
        try:
            return self._reset_within_the_game(self._reset)
        except Exception:  # A wrapper's `reset` may need the episode's seed or options.
            return self._reset_within_the_game(self._reset_as_at_the_start)

    def _reset_within_the_game(self, reset: Callable[[], Any]) -> Any:
        """None if it would start a new game. Unless it gets through, the wrappers' attributes are put back."""
        with suppress(_ReachedTheGame), ExitStack() as undo, patched(self, "_is_asking", True):
            for layer in self._wrappers.layers[:-1]:
                undo.callback(layer.__dict__.update, dict(layer.__dict__))
            result = reset()
            undo.pop_all()
            return result
        return None

    def _on_reset(self, **kwargs: Any) -> Any:  # Gymnasium's checker warns of any other name.
        if self._is_asking and not self._game_is_over():
            raise _ReachedTheGame
        if not self._is_asking and not self._was_reset:
            self._was_reset, self._resets_reach_game = True, not self._game.rewards
        if not self._is_asking:
            self._game.done = False
        return self._reset_core(**kwargs)


def score_sub_envs(envs: list[Env], checks: Checks, stack: ExitStack) -> list[WholeEpisodes]:
    """Make the single envs inside a vector env pay their task's reward."""
    listeners = []
    for env in envs:
        wrappers = RewardLayers(env, from_id=False)
        wrappers.switch_off_reshapers(stack)
        if not wrappers.is_plain:
            listeners.append(whole := WholeEpisodes(env, wrappers, checks, stack, used=_was_reset(env)))
            stack.enter_context(patched(env, "step", whole.step))
            stack.enter_context(patched(env, "reset", whole.reset))
    return listeners


def play_on_after_lost_lives(env: Env, stack: ExitStack) -> None:
    """Keep Gymnasium's AtariPreprocessing from ending an episode at a lost life. Its reset starts a new game."""
    switch = "terminal_on_life_loss"
    for layer in all_layers(env):
        if isinstance(layer, wrappers.AtariPreprocessing):
            stack.enter_context(patched(layer, switch, False))
    if (remote := remote_envs(env)) is not None and remote.has(switch):
        remote.patch(switch, False, stack)


def _was_reset(env: Env) -> bool:
    """Whether the env may have been reset before. Only the wrapper that `gymnasium.make` adds can deny that."""
    return all(layer.has_reset for layer in layers(env) if isinstance(layer, wrappers.OrderEnforcing))


def _step_of(layer: Env) -> Callable[[Any], Any]:
    # Looked up at each call, since a tap may be put on it later.
    return lambda action: layer.step(action)


def _depth_of_registered_env(chain: list[Env]) -> int:
    """The depth of the outermost layer that belongs to the registered id.

    `gymnasium.make` puts its two checking wrappers around what the entry point built, and then the id's own wrappers.
    """
    marks = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
    depth = next((depth for depth, layer in enumerate(chain) if isinstance(layer, marks)), len(chain) - 1)
    spec = spec_of(chain[-1])
    registered = gym.registry.get(spec.id) if spec else None
    own = {each.name for each in registered.additional_wrappers} if registered else set()
    while depth and (type(chain[depth - 1]).__name__ in own or keeps_reward(type(chain[depth - 1]))):
        depth -= 1
    return depth
