"""The plan by which a policy is played. Trying the policy out ends in one, and playing only reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.policies.action_spaces import Reading, Space
from rl_eval_callback.policies.agent_copy import AgentCopy
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.noise.serving import EpisodeNoise
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.scratch import Scratch
from rl_eval_callback.support import trees

UNREAD = Reading(lambda output: Actions(output, None), "its output as it is")
"""The reading until a trial call has shown what the policy returns."""


@dataclass(frozen=True)
class Plan:
    """Takes a `Step` to actions on one private copy: it holds the call, and the reading of its output."""

    copy: AgentCopy
    normalizer: Normalizer | None
    """The copy's normalizer, or None if there is none or the env applies it."""
    reader: Reader
    space: Space
    convention: Convention
    reading: Reading = UNREAD
    resets: tuple[Callable[[], None], ...] = ()
    """The policy's own `reset` methods that blank its memory."""
    pinned: tuple[Place, ...] = ()
    """Statistics that a call updates. They are put back after each."""
    draws: bool = False
    """Whether a call takes random numbers."""
    noise: EpisodeNoise | None = None
    """The source of each episode's own random numbers, if the policy's draws can be served from one."""
    scratch: Scratch | None = None
    """All that its calls write, if no call is to read that."""

    @property
    def remembers(self) -> bool:
        return self.convention.recurrent or bool(self.resets)

    @property
    def may_sample(self) -> bool:
        """Whether its draws may reach its actions, although it was asked to be deterministic."""
        return self.draws and self.reader.deterministic and not self.reading.draws_are_unused

    def reset(self) -> None:
        self.convention.reset()
        for reset in self.resets:
            reset()

    def act(self, step: Step) -> Actions:
        if not self.reader.unbatched:
            return self.reading.read(self.call(step))
        # Copies, since the policy may write the next row's answer into the same array.
        answers = {row: trees.copied(self.reading.read(self.call(row_of(step, row)))) for row in step.playing}
        idle = next(iter(answers.values()))
        rows = [answers.get(row, idle) for row in range(len(step.time))]
        values, floats = ([trees.take(each[part], 0) for each in rows] for part in range(2))
        return Actions(trees.stack(values), None if idle.floats is None else trees.stack(floats))

    def call(self, step: Step) -> Any:
        """Call the policy, and give what it returns."""
        self.convention.inputs.earlier = step.earlier
        if self.noise is not None:
            self.noise.begin_call(step)
        output = self.convention.act(step) if self.scratch is None else self.scratch.call(self.convention.act, step)
        if self.pinned:
            self.copy.journal.rewind(self.pinned)
        return output


def row_of(step: Step, rows: int | list[int]) -> Step:
    """The step of one row, without the batch axis; or of a batch of these rows."""
    parts = (step.observation, step.action, step.reward, step.time, step.task, step.mask)
    observation, action, reward, time, task, mask = (trees.take(part, rows) for part in parts)
    info = trees.take(step.info, rows) if isinstance(step.info, list) else step.info
    reward, time = np.asarray(reward), np.asarray(time)
    earlier = step.earlier and [trees.take(frame, rows) for frame in step.earlier]
    return Step(
        observation, action, reward, time, info, task, mask, earlier, step.playing, seed=trees.take(step.seed, rows)
    )
