"""Stable-Baselines3 and sb3-contrib: models through `predict`, and `VecEnv`s in this process or in others."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import SubprocessEnvs, core_of, layers, sub_envs
from rl_eval_callback.envs.reward import Transition, play_on_after_lost_lives, score_sub_envs
from rl_eval_callback.envs.wrappers import ends_at_lost_life, hiding_depth, is_statistics
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.policies.convention import Convention, no_mask
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, Policy, is_a, package_of, parameters_of, patched
from rl_eval_callback.support.libraries import Integration, integration_of
from rl_eval_callback.support.trees import Tree


class StableBaselines3(Integration):
    packages = ("stable_baselines3", "sb3_contrib")
    statistics_wrappers = ("Monitor",)
    reward_reshapers = ("ClipRewardEnv",)
    life_loss_wrappers = ("EpisodicLifeEnv",)
    input_wrappers = ("VecFrameStack", "VecExtractDictObs", "MaxAndSkipEnv", "StickyActionEnv", "AtariWrapper")
    normalizers = ("VecNormalize",)
    update_switch = "training"
    clip_attribute = "clip_obs"

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return VecEnvAdapter if is_a(env, "VecEnv") else None

    def inner_env(self, layer: Env) -> Env | None:
        return vars(layer).get("venv")

    def sub_envs(self, core: Env) -> list[Env]:
        return list(core.envs) if is_a(core, "DummyVecEnv") else []

    def remote_envs(self, core: Env) -> SubprocessEnvs | None:
        return SubEnvs(core) if is_a(core, "SubprocVecEnv") else None

    def normalizes(self, wrapper: Env) -> bool:
        return bool(vars(wrapper).get("norm_obs", True))

    def acting_part(self, policy: Policy) -> Policy:
        """A model's `policy`. The model also holds envs and buffers, and DQN's explores with training's generator."""
        owner = self._owner_of(policy)
        return owner.policy if is_a(owner, "BaseAlgorithm") and package_of(owner.predict) in self.packages else policy

    def training_env(self, policy: Policy) -> Env | None:
        return getattr(self._owner_of(policy), "env", None)

    def conventions(self, policy: Policy, deterministic: bool) -> list[Convention]:
        owner = self._owner_of(policy)
        return [] if owner is None else [Predict(owner, deterministic)]

    def _owner_of(self, policy: Policy) -> Policy:
        """The model or policy, also where its `predict` was named; None for anything else."""
        owner = getattr(policy, "__self__", None) if getattr(policy, "__name__", None) == "predict" else policy
        return owner if integration_of(owner) is self and is_a(owner, "BaseAlgorithm", "BasePolicy") else None


class Predict(Convention):
    takes_arrays = True

    def __init__(self, owner: Policy, deterministic: bool) -> None:
        network = getattr(owner, "policy", owner)
        self._predict, self._deterministic = owner.predict, deterministic
        self._name = f"{type(owner).__name__}.predict"
        if not deterministic and is_a(network, "DQNPolicy", "QRDQNPolicy"):
            raise EvalError(
                f"`deterministic=False` needs a distribution to sample from, and {self._name} has only Q-values. Leave "
                "`deterministic` at True, or pass a function of the observations that explores."
            )
        self.takes_mask = "action_masks" in parameters_of(owner.predict)
        self.recurrent = is_a(network, "RecurrentActorCriticPolicy")
        self.description, self.entered = f"{self._name}(obs, deterministic={deterministic})", (owner.predict,)

    def act(self, step: Step) -> Any:
        if self.takes_mask and step.mask is None:
            raise no_mask(self._name, "action_masks")
        masks = {"action_masks": trees.to_numpy(step.mask).astype(bool)} if self.takes_mask else {}
        observations = self.inputs(step.observation)
        actions, self.state = self._predict(observations, state=self.state, deterministic=self._deterministic, **masks)
        return actions


class SubEnvs(SubprocessEnvs):
    def call(self, name: str, *arguments: object) -> list[Any]:
        return list(self.vector.env_method(name, *arguments))

    def set(self, name: str, values: list[Any]) -> None:
        for row, value in enumerate(values):
            self.vector.env_method("set_wrapper_attr", name, value, indices=row)


class VecEnvAdapter(BatchAdapter):
    kind = "an SB3 VecEnv"

    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        self.rows = env.num_envs
        self.action_space = env.action_space
        self.core = [layer for layer in layers(env) if is_a(layer, "VecEnv")][-1]
        self._has_masks = False
        self._monitors: _Monitors | None = None
        if is_a(self.core, "DummyVecEnv", "SubprocVecEnv"):
            remote = SubEnvs(self.core)
            self.wears = remote.has("world")  # Box2D's, which remembers its contacts.
            self._has_masks = remote.has("action_masks")
            local = sub_envs(env)
            wrappers = [type(layer) for layer in layers(local[0])[:-1]] if local else remote.wrapper_classes()
            if hiding_depth(wrappers):
                self._monitors = _Monitors(remote, self.rows, wrappers)
                self.kind += ", scored by its Monitor"

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        for layer in layers(self.env):
            if is_a(layer, "VecNormalize"):
                stack.enter_context(patched(layer, "norm_reward", False))
        play_on_after_lost_lives(self.env, stack)
        self._listeners = score_sub_envs(sub_envs(self.env), checks, stack) if self._monitors is None else []

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        if (inner := core_of(self.env)) is not self.core and isinstance(inner, VectorEnv):
            # Such a converter, as SuperSuit's, has no way to pass a seed on.
            with patched(inner, "reset", partial(inner.reset, seed=seed, **options)):
                return self.env.reset(), list(self.core.reset_infos)
        self.env.seed(seed)
        if options:
            self.env.set_options(**options)
        if self._monitors is not None:
            self._monitors.before_reset()
        return self.env.reset(), list(self.core.reset_infos)

    def step(self, actions: Tree, /) -> Transition:
        observations, rewards, done, infos = self.env.step(actions)
        if not done.any():
            return observations, rewards, done, done, infos
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)
        if self._monitors is not None:
            done = self._monitors.note_endings(done, truncated)
        return observations, rewards, done & ~truncated, done & truncated, infos

    def render(self, row: int) -> Any:
        return self.core.env_method("render", indices=row)[0]

    def masks(self) -> Any:
        return np.array(self.core.env_method("action_masks")) if self._has_masks else None

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        for listener in self._listeners[row : row + 1]:
            listener.compare()
        return (None, None) if self._monitors is None else self._monitors.record(row)


class _Monitors:
    """Reads the `Monitor` in each sub-env, which is the only account of the raw reward that crosses a pipe."""

    def __init__(self, remote: SubEnvs, count: int, wrappers: list[type]) -> None:
        depth = hiding_depth(wrappers)
        self._sub_envs, self._count = remote, count
        self._above = ", ".join(cls.__name__ for cls in wrappers[:depth])
        self._loses_lives = any(map(ends_at_lost_life, wrappers))
        if [
            position
            for position, cls in enumerate(wrappers)
            if is_statistics(cls) and cls.__name__ != "RecordEpisodeStatistics"
        ] != [depth]:
            raise EvalError(
                f"The VecEnv's sub-envs reshape their rewards or episodes ({self._above}), and the raw score needs "
                "exactly one Monitor, beneath those wrappers: `wrap(Monitor(gymnasium.make(env_id)))`. Or pass the "
                "factory of one sub-env as `env`."
            )

    def before_reset(self) -> None:
        if self._loses_lives:  # Or the reset would carry on with an unfinished game.
            self._sub_envs.set("was_real_done", [True] * self._count)
        self._earlier = list(map(len, self._sub_envs.get("episode_returns")))
        self._finished: dict[int, tuple[float, int]] = {}

    def note_endings(self, done: Any, truncated: Any) -> Any:
        """Record the episodes that have ended, and return `done` without the rows that only lost a life."""
        done = done.copy()
        for row in set(np.flatnonzero(done).tolist()) - self._finished.keys():
            returns, lengths = (
                self._sub_envs.vector.env_method(name, indices=row)[0][self._earlier[row] :]
                for name in ("get_episode_rewards", "get_episode_lengths")
            )
            if returns:
                self._finished[row] = float(returns[0]), lengths[0]
            elif self._loses_lives and not truncated[row]:
                done[row] = False
            else:
                raise EvalError(
                    f"One of {self._above} ended an episode that the Monitor beneath it did not see end, so its raw "
                    "score is lost. Put the time limit beneath the Monitor, or pass the factory of one sub-env as "
                    "`env`."
                )
        return done

    def record(self, row: int) -> tuple[float, int]:
        if row in self._finished:
            return self._finished[row]
        (rewards,) = self._sub_envs.vector.get_attr("rewards", indices=row)  # Our cap has ended it.
        return float(sum(rewards)), len(rewards)
