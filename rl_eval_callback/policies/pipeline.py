"""From a `Step` to actions: the normalizer, the policy and the reading of its output."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn

from rl_eval_callback.actor import Actor, Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.policies.action_spaces import Reading, Space
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.policies.isolation import eval_mode
from rl_eval_callback.policies.journal import Journal
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import Generator, seed_generators


class Pipeline(Actor):
    """Lives for one evaluation, inside its isolation. Trial calls settle its parts before it plays."""

    convention: Convention
    reading: Reading

    def __init__(
        self, agent: Agent, normalizer: Normalizer | None, reader: Reader, space: Space, stack: ExitStack
    ) -> None:
        """`normalizer` is the agent's, unless the env applies that."""
        self.agent, self.normalizer, self.reader, self.space, self.stack = agent, normalizer, reader, space, stack
        self.ways = agent.ways(reader.deterministic)
        self.journal = Journal(*agent.structures)
        stack.callback(self.journal.close)
        self.generators: list[Generator] = [each for structure in agent.structures for each in structure.generators]
        self.resets: list[Any] = []
        """The policy's own `reset` methods that blank its memory."""
        self.pinned: list[Place] = []
        """Statistics that a call updates. They are put back after each."""

    @property
    def may_take_mask(self) -> bool:
        return any(convention.takes_mask for way in self.ways for convention in way.conventions)

    @property
    def remembers(self) -> bool:
        return self.convention.recurrent or bool(self.resets)

    def reset(self) -> None:
        self.convention.reset()
        for reset in self.resets:
            reset()

    def act(self, step: Step) -> Actions:
        if not self.reader.unbatched:
            return self.reading.read(self.output(step))
        # Copies, since the policy may write the next row's answer into the same array.
        answers = {row: trees.copied(self.reading.read(self.output(row_of(step, row)))) for row in step.playing}
        idle = next(iter(answers.values()))
        rows = [answers.get(row, idle) for row in range(len(step.time))]
        values, floats = ([trees.take(each[part], 0) for each in rows] for part in range(2))
        return Actions(trees.stack(values), None if idle.floats is None else trees.stack(floats))

    def output(self, step: Step) -> Any:
        self.convention.inputs.earlier = step.earlier
        output = self.convention.act(step)
        if self.pinned:
            self.journal.rewind(self.pinned)
        return output

    def seed(self, seed: int) -> None:
        seed_generators(seed, self.generators)

    def adopt(self, module: nn.Module) -> None:
        """Isolate a module that is about to run, if the walk did not find it."""
        structure = self.agent.structure
        if not any(module in each for each in self.agent.structures):
            known = len(structure.holders)
            structure.add(module, type(module).__name__)
            self.stack.enter_context(eval_mode([module], [structure]))
            self.journal.add(structure.holders[known:])


def row_of(step: Step, rows: int | list[int]) -> Step:
    """The step of one row, without the batch axis; or of a batch of these rows."""
    parts = (step.observation, step.action, step.reward, step.time, step.task, step.mask)
    observation, action, reward, time, task, mask = (trees.take(part, rows) for part in parts)
    info = trees.take(step.info, rows) if isinstance(step.info, list) else step.info
    reward, time = np.asarray(reward), np.asarray(time)
    earlier = step.earlier and [trees.take(frame, rows) for frame in step.earlier]
    return Step(observation, action, reward, time, info, task, mask, earlier, step.playing)
