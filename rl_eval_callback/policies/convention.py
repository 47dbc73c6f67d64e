"""One way of calling a policy."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector.utils import create_empty_array

from rl_eval_callback.actor import Actor, Step
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.action_spaces import Space
from rl_eval_callback.policies.inputs import Inputs
from rl_eval_callback.support import trees


class Convention(Actor):
    """An `Actor` that takes the env's own values through `inputs` to the user's policy."""

    description: str
    entered: tuple[object, ...]
    """The user's functions and modules that it calls. A snapshot holds what they can reach."""
    recurrent = False
    """Whether `state` is carried from step to step. Such a policy is played in rounds, and reset as a whole."""
    takes_mask = False
    takes_arrays = False
    """Whether the policy places its observations itself."""

    state: Any = None
    inputs: Inputs
    action_space: Space
    batched = True

    def reset(self) -> None:
        self.state = None


class ExplicitActor(Convention):
    """The user's own `Actor`, which is given the whole `Step` as tensors."""

    recurrent = True

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.description, self.entered = f"{type(actor).__name__}.act(step)", (actor.act, actor.reset)

    def reset(self) -> None:
        self._actor.reset()

    def act(self, step: Step) -> Any:
        place, action = self.inputs.place, step.action
        if action is None and self.action_space is not None:
            action = create_empty_array(self.action_space, step.time.size, np.zeros)
            action = action if self.batched else trees.take(action, 0)
        observation = self.inputs(step.observation)
        # Copies, since an env may reuse its tensors and an actor may keep them.
        observation, action = trees.copied((observation, place(action)))
        info = list(step.info) if isinstance(step.info, list) else step.info
        task = [None] * step.time.size if step.task is None and self.batched else step.task
        own = replace(step, observation=observation, action=action, info=info, task=task)
        own.reward, own.time = place(step.reward), replace(place, floats_only=False)(step.time)  # type: ignore[type-var]
        return self._actor.act(own)


def no_mask(policy_name: str, parameter: str) -> EvalError:
    return EvalError(
        f"{policy_name} needs {parameter!r}, but the env has neither info['action_mask'] nor an `action_masks()` "
        "method."
    )
