"""The private copy of an agent: its policy and, if that is called, its normalizer."""

from dataclasses import replace
from functools import cached_property

from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.contents import Contents
from rl_eval_callback.policies.copying.private_copy import Original, PrivateCopy
from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.ways import Way
from rl_eval_callback.support.foreign import Env


def prepare_original(agent: Agent, isolation: Isolation, needs: Needs, env: Env = None) -> Original:
    """Read what the agent's code reaches, and hold those modules in eval mode, so that copies can be made."""
    normalizer = agent.normalizer
    called = {"normalizer": normalizer.named} if isinstance(normalizer, CalledNormalizer) else {}
    entered = agent.entry_points(), normalizer and normalizer.live
    return Original(called | {"policy": agent.policy}, entered, isolation, needs, env)


class AgentCopy(PrivateCopy):
    """A private copy of an agent. Its `agent` has the copied policy and normalizer."""

    def __init__(self, agent: Agent, original: Original) -> None:
        self._users_agent = agent
        self._ways: dict[bool, list[Way]] = {}
        super().__init__(original)

    @cached_property
    def agent(self) -> Agent:
        normalizer = self._users_agent.normalizer
        if "normalizer" in self.roots:
            normalizer = CalledNormalizer(self.roots["normalizer"])
        return replace(self._users_agent, policy=self.roots["policy"], normalizer=normalizer)

    @property
    def structure(self) -> Contents:
        """The walk over the copied policy."""
        return self.structures["policy"]

    def ways(self, deterministic: bool) -> list[Way]:
        if deterministic not in self._ways:
            self._ways[deterministic] = self.agent.ways(deterministic)
        return self._ways[deterministic]

    def start_from_here(self) -> None:
        super().start_from_here()
        if isinstance(normalizer := self.agent.normalizer, CalledNormalizer):
            normalizer.structure = self.structures["normalizer"]

    def is_normalizers(self, value: object) -> bool:
        """Whether it is part of a called normalizer, other than one that holds the policy as well."""
        structure = self.structures.get("normalizer")
        return structure is not None and value in structure and self.agent.owner not in structure
