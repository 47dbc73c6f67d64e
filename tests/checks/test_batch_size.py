"""Code that was written for one observation may count the batch's rows by mistake."""

import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo


def shared_among_its_values(obs):
    return obs / obs.numel()


@pytest.mark.parametrize("num_episodes", [2, 3, 32])
def test_a_policy_that_reads_the_batchs_size_is_refused_and_the_fix_gives_the_plain_loops_score(num_episodes):
    with pytest.raises(EvalError, match=r"batched=False.*row_mixing"):
        evaluate(shared_among_its_values, Echo, num_episodes=num_episodes)
    assert evaluate(shared_among_its_values, Echo, num_episodes=num_episodes, batched=False).metrics["avg_reward"] == 1


class CountsRowsForSteps:
    def reset(self):
        self.steps = 0

    def __call__(self, obs):
        self.steps += len(obs)
        return obs[:, :1] * 0 + 1 - 1e-4 * self.steps


def test_a_memory_that_counts_rows_is_refused_although_its_first_actions_differ_by_only_a_percent():
    with pytest.raises(EvalError, match=r"batched=False.*row_mixing"):
        evaluate(CountsRowsForSteps(), Echo)
