"""One env, of whatever library, with Gymnasium's `reset` and `step` and the task's own reward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gymnasium import wrappers

from rl_eval_callback.envs.layers import all_layers, core_of, is_single_use, layers, remote_envs, sub_envs
from rl_eval_callback.envs.reward import RewardLayers, Transition, WholeEpisodes, play_on_after_lost_lives
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.support.foreign import Env, defining_class, package_of
from rl_eval_callback.support.libraries import integration_of
from rl_eval_callback.support.trees import Tree

_BOOKKEEPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


class Adapter(ABC):
    """What is known of one env, and how it is reset and stepped."""

    rows = 1
    action_space: Any
    """The action space of one row, or None if the env declares none."""
    wears = False
    """Whether the env is known to change as it is used, so that a seeded reset does not make it like new."""
    stays_fresh = False
    """Whether a seeded reset is known to make it like new, so that no replay has to prove that."""
    ignores_seed = False
    """Whether the env is known to take its seed only when it is built."""
    takes_options = True
    may_draw_globally = True
    """Whether the env may draw from the global generators."""

    def __init__(self, env: Env, from_id: bool = False) -> None:
        """With `from_id`, all of the env's wrappers are part of its task."""
        self.env, self.from_id = env, from_id
        self.core = core_of(env)

    @property
    def can_be_built_again(self) -> bool:
        return not is_single_use(self.env)

    def spaces(self) -> tuple[Any, Any]:
        """The observation space, where it matters, and the action space of one row. A reset may have made them anew."""
        return None, self.action_space

    @property
    def may_couple_rows(self) -> bool:
        """Whether one row's actions may affect another row, for all that we know of the env."""
        return False

    @abstractmethod
    def enter(self, stack: ExitStack, checks: Checks) -> None:
        """Make the env ready for an evaluation; the stack undoes it."""

    @abstractmethod
    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        """Reset every row, with `options=` only if there are any. Gives the observations and the info."""

    @abstractmethod
    def step(self, actions: Tree, /) -> Transition: ...

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        """Call it when the row's episode has ended, to check whose reward was scored.

        Gives the episode's return and length where the env's steps do not show them, and otherwise None for each.
        """
        return None, None


class BatchAdapter(Adapter):
    """The base for a family of batched envs.

    An env that gives tensors is given tensors. Rows that have finished are stepped along with the others.
    """

    kind = "one batched env"
    may_reset_within_step = True
    """Whether the step that ends an episode may already give the next one's first observation."""

    @property
    def may_couple_rows(self) -> bool:
        core = core_of(self.env)
        library = integration_of(core)
        is_known = package_of(defining_class(type(core), "step")) in library.packages or library.simulates_rows_apart
        return self.rows > 1 and not is_known and not sub_envs(self.env) and remote_envs(self.env) is None

    @abstractmethod
    def render(self, row: int) -> Any: ...

    def masks(self) -> Any:
        """The legal actions, for an env that does not put them in `info["action_mask"]`. Otherwise None."""
        return None


class SingleAdapter(Adapter):
    """The adapter of a Gymnasium env without a batch axis."""

    def __init__(self, env: Env, from_id: bool = False, used: bool = False) -> None:
        super().__init__(env, from_id)
        self.wears = uses_box2d(env)
        self.reward_layers = RewardLayers(env, from_id)
        self._used = used
        self._is_bare = all(type(layer) in _BOOKKEEPERS for layer in layers(env)[:-1])
        self.may_draw_globally = not self._is_bare or package_of(type(self.core)) != "gymnasium"

    def spaces(self) -> tuple[Any, Any]:
        return getattr(self.env, "observation_space", None), getattr(self.env, "action_space", None)

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        if not self._is_bare:
            play_on_after_lost_lives(self.env, stack)
        self.reward_layers.switch_off_reshapers(stack)
        plain = self.reward_layers.is_plain
        self._whole = None if plain else WholeEpisodes(self.env, self.reward_layers, checks, stack, self._used)
        # These wrappers cost a tenth of a cheap env's step, so the loop counts the time limit in their stead.
        inner: Any = self._whole or self.env
        self.time_limit = math.inf
        while type(inner) in _BOOKKEEPERS:
            self.time_limit = min(self.time_limit, vars(inner).get("_max_episode_steps", math.inf))
            inner = inner.env
        self.fastest_step: Callable[[Tree], Transition] = inner.step

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        self._used = True
        return checked_reset((self._whole or self.env).reset(seed=seed, **options))

    def step(self, actions: Tree, /) -> Transition:
        return self.fastest_step(actions)

    @property
    def lives_lost(self) -> int:
        return 0 if self._whole is None else self._whole.lives_lost

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        if self._whole is None:
            return None, None
        self._whole.compare()
        return None, self._whole.length


GYMNASIUMS_API = (
    "Let it have `reset(self, *, seed=None, options=None)`, which returns (observation, info), and a `step` that "
    "returns (observation, reward, terminated, truncated, info)."
)


def checked_reset(result: object) -> tuple[Tree, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise EvalError(f"The env's `reset` returned no pair, as in the old `gym` API. {GYMNASIUMS_API}")
    return result


def uses_box2d(env: Env) -> bool:
    """Whether the env holds a Box2D world. That remembers contacts across resets, which few episodes show."""
    return any(package_of(type(value)) == "Box2D" for value in vars(all_layers(env, rows=1)[-1]).values())
