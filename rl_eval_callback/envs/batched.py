"""A batched env, played in rounds: one full reset, then each row's first episode."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.batch import Actions, LocalEnvs, may_be_non_finite, not_one_reward, stacked_masks
from rl_eval_callback.envs.info import BatchInfo, Column, final_info, look_up
from rl_eval_callback.envs.layers import core_of, declared_limit, env_name
from rl_eval_callback.envs.slots import Prepare, Slots
from rl_eval_callback.envs.starts.evidence import Judge
from rl_eval_callback.errors import Checks, EvalError, StartOver, quote
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_float64
from rl_eval_callback.support.lazy_torch import Tensor, torch
from rl_eval_callback.support.libraries import integration_of
from rl_eval_callback.support.trees import Array, Tree

HOST_DEVICES = ("cpu",)
_ENDLESS = 10**8
"""A step limit from this size on stands for no limit, since it would take days to reach."""


class BatchedEnv(LocalEnvs):
    """Plays one batched env, with no loop over its rows and one read from an accelerator for each step."""

    independent = False

    def __init__(self, slots: Slots, seed: int) -> None:
        super().__init__(slots, seed)
        adapter = self._adapter
        self.rows, self.may_reset_within_step = adapter.rows, adapter.may_reset_within_step
        self.kind = f"{env_name(adapter.env)} as {adapter.kind}"
        self.step_limit = declared_limit(adapter.env)
        self._library = integration_of(adapter.core)

    @property
    def env(self) -> Env:
        return self._adapter.env

    @contextmanager
    def ready(
        self, prepare: Prepare, checks: Checks, judge: Judge, info_keys: Collection[str], first: int
    ) -> Iterator[None]:
        def prepare_with_simulator(env: Env, stack: ExitStack) -> None:
            prepare(env, stack)
            self._library.prepare(core_of(env), stack, checks)

        with super().ready(prepare_with_simulator, checks, judge, info_keys, first):
            yield

    def enter(self, prepare: Prepare, stack: ExitStack) -> None:
        """Do nothing, since `Slots` prepares the one env."""

    def reset(self, episodes: Mapping[int, int], step: Step) -> None:
        if self._library.has_endless_mode and self.cap == self.step_limit and self.cap >= _ENDLESS:
            raise EvalError(
                f"The env's episodes may last {self.cap:,} steps, as in a config for play, so the evaluation might "
                "never end. Pass `max_episode_steps`, or give the config training's `episode_length_s`."
            )
        number = next(iter(episodes.values())) // self.rows
        try:
            self._observations, step.info, recording = self.starter.start(0, number)
        except (EvalError, StartOver):
            raise
        except Exception as error:
            seed = self.seed + number * self.rows
            raise EvalError(f"The env's reset with seed {seed} raised {quote(error)}") from error
        _require_rows(self._observations, self.rows)
        self._step = recording.recorded(self._adapter.step) if recording else self._adapter.step
        leaf = trees.first_leaf(self._observations)
        self._device = leaf.device if isinstance(leaf, Tensor) else None
        self._unfinished = np.zeros(self.rows, bool)
        self._unfinished[list(episodes)] = True

    def observe(self) -> Tree:
        return self._observations

    def masks(self, step: Step) -> Array | None:
        info = step.info
        if isinstance(info, Mapping):
            mask, reported = look_up(info, "action_mask")
            if isinstance(reported, np.ndarray) and not reported.all():
                mask = stacked_masks([each if has else None for each, has in zip(mask, reported, strict=True)])
        else:
            mask = stacked_masks([row.get("action_mask") for row in info])
        mask = self._adapter.masks() if mask is None else mask
        if mask is None:
            return None
        # A row that has finished may have no legal action left, which would break a masked policy.
        if not isinstance(mask, Tensor):
            return np.where(self._unfinished.reshape(-1, *[1] * (np.ndim(mask) - 1)), mask, np.ones_like(mask))
        idle = torch.as_tensor(~self._unfinished, device=mask.device)
        return mask.masked_fill(idle.reshape(-1, *[1] * (mask.ndim - 1)), 1)

    def step(self, actions: Actions, step: Step) -> None:
        step.action = self._for_the_env(actions.values)
        own = trees.copied(step.action)  # Some envs write to it.
        try:
            self._observations, reward, terminated, truncated, step.info = self._step(own)
        except EvalError:
            raise
        except Exception as error:
            step.unclipped = trees.to_numpy(actions.floats)
            self.refuse_non_finite_actions(step)
            first, *_, last = *step.playing.values(), *step.playing.values()
            where = f"episodes {first} to {last} (seeds {self.seed + first} to {self.seed + last})"
            raise EvalError(f"Stepping the env in {where}, step {step.time.max() + 1} raised {quote(error)}") from error
        parts: Iterable[Any] = actions.floats, reward, terminated, truncated
        on_host = {}
        if self._device is not None and self._device.type not in HOST_DEVICES:
            on_host = self._read(parts, step.info)
            parts = [on_host.get(id(part), part) for part in parts]
        step.unclipped, reward, terminated, truncated = map(trees.to_numpy, parts)
        try:
            step.reward = np.asarray(reward, np.float64).reshape(self.rows)
        except (TypeError, ValueError):
            raise not_one_reward(reward) from None
        if step.unclipped is not None and may_be_non_finite(step.unclipped):
            self.refuse_non_finite_actions(step)
        if may_be_non_finite(step.reward):
            self.refuse_non_finite_rewards(step)
        done = np.logical_or(terminated, truncated).reshape(self.rows)
        self._info, step.ended = BatchInfo(step.info, done, on_host), {}
        if (rows := (done & self._unfinished).nonzero()[0]).size:
            self._unfinished[rows] = False
            endings = zip(rows.tolist(), np.reshape(terminated, self.rows)[rows].tolist(), strict=True)
            step.ended = {row: "terminated" if flag else "truncated" for row, flag in endings if row in step.playing}

    def column(self, step: Step, key: str, rows: Iterable[int], strict: bool = True) -> Column | None:
        return self._info.column(key, rows, strict)

    def render(self, row: int) -> Any:
        return self._adapter.render(row)

    @property
    def _adapter(self) -> BatchAdapter:
        return cast("BatchAdapter", self.starter[0])

    def _for_the_env(self, actions: Tree) -> Tree:
        if self._device is not None and not has_float64(self._device):
            actions = trees.map_leaves(_without_float64, actions)
        return trees.moved(actions, self._device)

    def _read(self, parts: Iterable[object], info: Any) -> dict[int, Array]:
        """Fetch all that this step needs from the device in one transfer. Gives arrays by each tensor's `id`."""
        infos = info, final_info(info)
        wanted = [*parts, *(part for each in infos for key in self.info_keys for part in look_up(each, key))]
        tensors = [part for part in wanted if isinstance(part, Tensor) and part.device == self._device]
        dtype = torch.float64 if any(each.dtype is torch.float64 for each in tensors) else torch.float32
        flat = torch.cat([each.reshape(-1).to(dtype) for each in tensors]).numpy(force=True)
        pieces = np.split(flat, np.cumsum([each.numel() for each in tensors])[:-1])
        return {id(each): piece.reshape(each.shape) for each, piece in zip(tensors, pieces, strict=True)}


def _require_rows(part: Tree, rows: int, name: str = "observation") -> None:
    if isinstance(part, Mapping):
        for key, each in part.items():
            _require_rows(each, rows, f"{name}[{key!r}]")
        return
    try:
        trees.take(part, min(rows - 1, 1))  # A longer array that all rows share does no harm.
    except (TypeError, IndexError):
        raise EvalError(
            f"The batched env's `{name}` has no entry for each of its {rows} rows. Repeat the value for each, as "
            "`np.full(num_envs, value)` does, or move it to `info`."
        ) from None


def _without_float64(leaf: Array) -> Array:
    tensor = torch.as_tensor(leaf)
    return tensor.float() if tensor.dtype is torch.float64 else tensor
