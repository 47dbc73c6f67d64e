"""A policy with its normalizer, tried out on the first observations and then called once for each batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.envs.protocol import Actions, Rows, locate
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.isolation.generators import generator_fingerprint, kept_generators, seed_generators
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.inputs import CalledNormalizer, Inputs
from rl_eval_callback.policies.outputs import Reader, Reading
from rl_eval_callback.policies.pinning import Pins, switch_off_updates
from rl_eval_callback.policies.placement import Placement
from rl_eval_callback.policies.shortcuts import take_shortcuts
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.settings import Settings

_ACTOR_GROUPS = ("policy", "actor")
_TORCHRL_BOOKKEEPING = frozenset({"is_init", "step_count", "episode_reward", "action_mask"})


class Actor:
    """Lives for one evaluation, inside its isolation."""

    def __init__(
        self,
        subject: Subject,
        rows: Rows,
        settings: Settings,
        normalize: Callable[[Any], Any] | None,
        threads: int,
        stack: ExitStack,
    ) -> None:
        """`normalize` is applied to the env's observations before anything else. `threads` is how many we may use."""
        self._threads = threads
        switch_off_updates(subject.reach, stack)
        self._stack = stack
        self._subject = subject
        self._rows = rows
        self._settings = settings
        self._normalize = normalize
        self._calls = subject.calls(settings.deterministic)
        reach = subject.normalizer_reach
        self._normalizer = None if reach is None else CalledNormalizer(subject.normalizer, reach)
        self._inputs = Inputs(Placement.of_policy(subject.policy_reach), self._normalizer)
        self._pins = Pins(subject.reach, subject.normalizer_reach)
        self._call = self._calls[0]
        self._reading: Reading | None = None
        self._checks_every_step = False
        self._state: Any = None
        self.recurrent = self._call.recurrent

    def begin_round(self, seed: int) -> None:
        self._state = None
        if self._reading is None:
            with kept_generators(self._subject.reach.generators):
                observations, mask = self._observe()
                self._speed_up(self._try_out(observations, mask), observations, mask)
        seed_generators(seed, self._subject.reach.generators)

    def act(self) -> Actions:
        observations, mask = self._observe()
        try:
            check = self._answer(_copied(observations), self._state, mask)[0] if self._checks_every_step else None
            actions, self._state = self._answer(observations, self._state, mask)
        except EvalError:
            raise
        except Exception as error:
            index, steps = next(iter(self._rows.running().items()))
            where = locate(index, self._settings.seed, steps + 1)
            raise EvalError(f"The policy, on the batch that holds {where}, raised {quote(error)}") from error
        if check is not None and not _agree(check, actions):
            raise self._samples()
        return actions

    def finish(self) -> None:
        self._pins.refuse_late_movement()

    def describe_policy(self) -> str:
        return f"{self._call.description}, taking {self._reading.description}" if self._reading else ""

    def describe_normalizer(self) -> str | None:
        if self._normalizer is None:
            return None
        inside = ", which the policy applies itself" if self._inputs.normalizer is None else ""
        return f"{self._normalizer.description}, {'pinned' if self._pins.pinned else 'frozen'}{inside}"

    def _observe(self) -> tuple[Any, Any]:
        observations = self._rows.observations()
        if self._normalize is not None:
            observations = self._normalize(observations)
        return observations, self._inputs.plain(self._rows.masks()) if self._call.takes_mask else None

    def _answer(self, observations: Any, state: Any, mask: Any) -> tuple[Actions, Any]:
        output, state = self._call.run(self._call.arrange(observations, self._inputs), state, mask)
        if self._pins.pinned:
            self._pins.restore()
        return self._read(output), state

    def _try_out(self, observations: Any, mask: Any) -> Actions:
        generators = self._subject.reach.generators
        self._subject.training.check_observations(observations)
        self._choose_call(observations, mask)

        def trial(seed: int) -> Actions:
            seed_generators(seed, generators)
            return Actions(*_copied(self._answer(_copied(observations), None, mask)[0]))

        self._pins.restore_everything()
        seed_generators(0, generators)
        undrawn = generator_fingerprint(generators)
        first = trial(0)
        draws = generator_fingerprint(generators) != undrawn
        self._pins.after_first_call()
        second = trial(0)
        if self._pins.after_second_call(self._rows.count):
            second = trial(0)
        self._refuse_early_update(observations, mask)
        if not _agree(first, second):
            raise EvalError(
                f"{self._call.description} gives different actions for the same observations. If it samples, name "
                "its deterministic method in `policy`. If it has a memory, pass a function "
                "`policy(obs, state) -> (action, state)`."
            )
        if draws and self._settings.deterministic:
            if not _agree(first, trial(1)):
                raise self._samples()
            # A confident or epsilon-greedy policy agrees with itself nearly every time.
            self._checks_every_step = not (self._reading and self._reading.draws_are_unused)
        return first

    def _speed_up(self, expected: Actions, observations: Any, mask: Any) -> None:
        assert self._reading is not None
        with ExitStack() as shortcuts:
            if take_shortcuts(self._subject.reach.modules, self._rows.count, self._threads, shortcuts):
                seed_generators(0, self._subject.reach.generators)
                # A policy may hook or swap its layers as it runs.
                with suppress(Exception):
                    if trees.same(expected, self._answer(_copied(observations), None, mask)[0]):
                        self._stack.enter_context(shortcuts.pop_all())
        if isinstance(trees.first_leaf(observations), np.ndarray) and not self._checks_every_step:
            self._read = self._reading.read_arrays or self._read

    def _choose_call(self, observations: Any, mask: Any) -> None:
        failures: list[Exception] = []
        for call in _with_actor_group(self._calls, observations):
            self._call = call
            try:
                output = self._first_output(observations, mask)
                reader = Reader(self._rows.count, self._settings.deterministic)
                self._reading = reader.reading(output, self._rows.action_space)
            except Exception as error:
                failures.append(error)
                self._pins.restore_everything()
            else:
                self._refuse_dropped_state(output)
                self._read = self._reading.read
                return
        for failure in failures:
            if isinstance(failure, EvalError):
                raise failure
        layers = [module for module in self._subject.policy_reach.modules if isinstance(module, nn.Linear | nn.Conv2d)]
        expected = (
            f" Its first layer takes {layers[0].in_features}." if layers and isinstance(layers[0], nn.Linear) else ""
        )
        raise EvalError(
            f"{self._calls[0].description} failed on an observation of {trees.describe_sizes(observations)}.{expected} "
            "Build the evaluation env with the same wrappers as the training env, or do the preprocessing in "
            f"`policy`. ({'; '.join(dict.fromkeys(map(quote, failures)))})"
        ) from failures[0]

    def _first_output(self, observations: Any, mask: Any) -> Any:
        """Also finds out whether the policy applies the normalizer itself, so that it is not applied twice."""

        def run() -> Any:
            return self._call.run(self._call.arrange(_copied(observations), self._inputs), None, mask)[0]

        normalizer, reach = self._normalizer, self._subject.policy_reach
        if normalizer is not None and normalizer.may_be_called_by(reach):
            self._inputs.normalizer = None
            with normalizer.calls_from(reach) as calls, suppress(Exception):
                output = run()
                if calls:
                    return output
        self._inputs.normalizer = normalizer
        return run()

    def _refuse_dropped_state(self, output: Any) -> None:
        has_memory = any(isinstance(each, nn.RNNBase | nn.RNNCellBase) for each in self._subject.policy_reach.modules)
        if has_memory and not self._call.recurrent and isinstance(output, tuple) and _holds_rnn_state(output[1:]):
            raise EvalError(
                f"{self._call.description} seems to return a recurrent state, but has no `state` parameter to take "
                "it back. Pass a function `policy(obs, state) -> (action, state)`; `state` is None at the start."
            )

    def _refuse_early_update(self, observations: Any, mask: Any) -> None:
        # Two rows at least, so that one can disturb the other.
        rows = [0] * max(2, self._rows.count)
        if trees.is_tensordict(observations):
            observations = observations[rows]
        observations, mask = trees.map_leaves(lambda leaf: leaf[rows], (observations, mask))

        def trace(batch: Any) -> list[Any]:
            seen: list[Any] = []
            with ExitStack() as hooks:
                # An argmax would hide a small change, so look at what each layer is given.
                for module in self._subject.policy_reach.modules:
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, given: seen.append(_copied(given))))
                seed_generators(0, self._subject.reach.generators)
                arranged = self._call.arrange(batch, self._inputs)
                seen += [_copied(arranged), self._call.run(arranged, None, mask)[0]]
            return [leaf[0] for _, leaf in trees.leaves(seen) if leaf.shape[:1] == (len(rows),)]

        self._pins.refuse_early_update(trace, observations)

    def _samples(self) -> EvalError:
        return EvalError(
            f"{self._call.description} samples its actions. Name its deterministic method in `policy`, return the "
            "distribution or the logits instead of a sample, or pass `deterministic=False` to score the sampling."
        )


def _copied(tree: Any) -> Any:
    return trees.map_leaves(trees.copy_leaf, tree)


def _agree(one: Actions, other: Actions) -> bool:
    # Not to the bit: some CUDA kernels add in no fixed order.
    pairs = zip(trees.leaves(one), trees.leaves(other), strict=True)
    return all(torch.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True) for (_, a), (_, b) in pairs)


def _holds_rnn_state(parts: tuple[Any, ...]) -> bool:
    return any(leaf.ndim > 1 and leaf.shape[-1] > 1 for _, leaf in trees.leaves(parts))


def _with_actor_group(calls: list[Call], observations: Any) -> list[Call]:
    """Isaac Lab and mjlab give the actor one group of the observation; the others are privileged.

    TorchRL's envs put a plain observation under a key too.
    """
    keys = list(observations.keys()) if isinstance(observations, Mapping) else []
    group = next((name for name in _ACTOR_GROUPS if name in keys), None)
    if set(keys) - _TORCHRL_BOOKKEEPING == {"observation"}:
        group = "observation"
    if group is None:
        return calls

    def on_group(call: Call) -> Call:
        return replace(
            call,
            description=f"{call.description} on the {group!r} group",
            arrange=lambda observations, inputs: call.arrange(observations[group], inputs),
        )

    return [*calls, *map(on_group, calls)]
