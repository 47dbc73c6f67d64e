"""Read the task's own reward and episode end from beneath the wrappers that reshape them for training."""

from contextlib import ExitStack
from typing import Any

from rl_eval_callback.envs.layers import RemoteMembers, all_layers, layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, lineage, patched

STATISTICS = frozenset({"RecordEpisodeStatistics", "Monitor"})
LIFE_LOSS = frozenset({"EpisodicLifeEnv"})
_NEVER_RAW = frozenset({"NormalizeReward", "ClipReward", "ClipRewardEnv"}) | LIFE_LOSS
_RESHAPE_REWARD = frozenset({"RewardWrapper", "VectorRewardWrapper"})
_PASS_REWARD_ON = STATISTICS | {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("ObservationWrapper", "ActionWrapper", "VectorObservationWrapper", "VectorActionWrapper"),
}


def raw_depth(wrappers: list[type]) -> int:
    """How many of these wrappers, counted from the outside, stand between us and the raw reward.

    The innermost statistics wrapper marks what the user calls the return, unless normalization, clipping or
    life-loss lies beneath even that. Without one, the raw reward is beneath every reward wrapper.
    """
    names = [lineage(cls) for cls in wrappers]
    statistics = [depth for depth, name in enumerate(names) if name & STATISTICS]
    reshaping = _NEVER_RAW if statistics else _NEVER_RAW | _RESHAPE_REWARD
    depth = max([0, *statistics, *(depth + 1 for depth, name in enumerate(names) if name & reshaping)])
    return 0 if all(name & _PASS_REWARD_ON for name in names[:depth]) else depth


def raw_layer(env: Any) -> Any:
    """The layer whose `step` gives the raw reward, or None if the env itself does."""
    chain = layers(env)
    depth = raw_depth([type(layer) for layer in chain[:-1]])
    return chain[depth] if depth else None


def play_on_after_lost_lives(env: Any, stack: ExitStack) -> None:
    """Gymnasium's AtariPreprocessing would end the episode there, and its reset would start a new game."""
    switch = "terminal_on_life_loss"
    for layer in all_layers(env):
        if vars(layer).get(switch):
            stack.enter_context(patched(layer, switch, False))
    if (remote := RemoteMembers.of(env)) is not None and remote.has(switch):
        before = remote.get(switch)
        stack.push(remote.restorer(switch, before))
        remote.set(switch, [False] * len(before))


class Tap:
    """Listens to one layer of a single env."""

    def __init__(self, layer: Any, stack: ExitStack) -> None:
        self._step, self._reset = layer.step, layer.reset
        self._earned = 0.0
        self.steps = 0
        self.resets = 0
        self.done = False
        stack.enter_context(patched(layer, "step", self._on_step))
        stack.enter_context(patched(layer, "reset", self._on_reset))

    def take_reward(self) -> float:
        earned, self._earned = self._earned, 0.0
        return earned

    def _on_step(self, action: Any) -> Any:
        result = self._step(action)
        self._earned += float(result[1])
        self.steps += 1
        self.done = bool(result[2] or result[3])
        return result

    def _on_reset(self, **keywords: Any) -> Any:
        self.steps, self.done = 0, False
        self.resets += 1
        return self._reset(**keywords)


class WholeEpisodes:
    """A single env as its raw layer sees it: unclipped rewards, and one episode for the whole game."""

    def __init__(self, env: Any, layer: Any, stack: ExitStack) -> None:
        self._env = env
        self._tap = Tap(layer, stack)
        self._counts_steps = is_a(layer, *STATISTICS)
        self._life_wrappers = [each for each in layers(env) if "was_real_done" in vars(each)]
        self.length: int | None = None
        """The statistics wrapper's count, which differs from ours under frame skipping."""

    def reset(self, seed: int) -> Any:
        for wrapper in self._life_wrappers:
            wrapper.was_real_done = True  # Or it would carry on with an unfinished game.
        resets = self._tap.resets
        self._tap.take_reward()
        result = self._env.reset(seed=seed)
        if self._tap.resets == resets:
            raise EvalError(
                "A wrapper kept `reset` from reaching the env, so the episode would not start from its seed. Leave "
                "the life-loss wrapper out of the evaluation env."
            )
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        tap = self._tap
        observation, _, terminated, truncated, info = self._env.step(action)
        reward, steps = tap.take_reward(), tap.steps
        if terminated and not truncated and not tap.done:
            # A lost life, if the wrappers' reset leaves the game running.
            resets = tap.resets
            next_observation, next_info = self._env.reset()
            if tap.resets == resets:
                observation, info, terminated = next_observation, next_info, tap.done
                reward, steps = reward + tap.take_reward(), tap.steps
        self.length = steps if self._counts_steps else None
        return observation, reward, terminated, truncated, info
