import einops
import torch

from rl_eval_callback import Evaluator
from tests.fakes import Echo


class Rearranges(torch.nn.Module):
    def forward(self, obs):
        return 3 * einops.rearrange(obs, "rows (a b) -> rows (b a)", a=1)


def test_a_policy_that_calls_einops_is_scored_in_a_worker():
    Rearranges()(torch.ones(1, 1))  # As training does. It fills einops's caches.
    with Evaluator(Echo, num_episodes=1, num_workers=1, policy_in_workers=True) as evaluator:
        for policy in (Rearranges(), lambda obs: 3 * einops.rearrange(obs, "a b -> a b")):
            assert evaluator.evaluate(policy).returns.tolist() == [3]
