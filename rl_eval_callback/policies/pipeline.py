"""Observations to actions by one call, one normalizer and one reading."""

from contextlib import ExitStack
from typing import Any

from rl_eval_callback import trees
from rl_eval_callback.envs.protocol import Actions
from rl_eval_callback.isolation.generators import seed_generators
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.inputs import CalledNormalizer, Inputs
from rl_eval_callback.policies.outputs import Reading
from rl_eval_callback.policies.pinning import Pins
from rl_eval_callback.policies.placement import Placement
from rl_eval_callback.policies.subject import Subject


class Pipeline:
    """`choosing` settles `call`, `reading` and whether `inputs` has the normalizer."""

    reading: Reading

    def __init__(self, subject: Subject, call: Call) -> None:
        reach = subject.normalizer_reach
        self.subject = subject
        self.call = call
        self.normalizer = None if reach is None else CalledNormalizer(subject.normalizer, reach)
        self.inputs = Inputs(Placement.of_policy(subject.policy_reach), self.normalizer)
        self.pins = Pins(subject.reach, reach)

    def answer(self, observations: Any, state: Any, mask: Any) -> tuple[Actions, Any]:
        output, state = self.call.run(self.call.arrange(observations, self.inputs), state, mask)
        if self.pins.pinned:
            self.pins.restore()
        return self.reading.read(output), state

    def seed(self, seed: int = 0) -> None:
        seed_generators(seed, self.subject.reach.generators)

    def trial(self, observations: Any, mask: Any, seed: int = 0) -> Actions:
        self.seed(seed)
        return Actions(*trees.copied(self.answer(trees.copied(observations), None, mask)[0]))

    def raw_output(self, observations: Any, mask: Any) -> Any:
        self.seed()
        return self.call.run(self.call.arrange(trees.copied(observations), self.inputs), None, mask)[0]

    def trace(self, observations: Any, mask: Any) -> list[Any]:
        """The output, and what the policy and each layer were given. An argmax alone would hide a small change."""
        seen: list[Any] = []
        with ExitStack() as hooks:
            for module in self.subject.policy_reach.modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, given: seen.append(trees.copied(given))))
            self.seed()
            arranged = self.call.arrange(trees.copied(observations), self.inputs)
            seen += [trees.copied(arranged), self.call.run(arranged, None, mask)[0]]
        return [leaf for _, leaf in trees.leaves(seen)]
