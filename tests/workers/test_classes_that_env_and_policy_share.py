"""A snapshot leaves out the methods that the policy does not use. An env in the same worker may need them."""

from tests.forked import run_forked

SCRIPT = """
    import lightning as L, torch
    from rl_eval_callback import Evaluator
    from tests.fakes import Echo

    class Player(L.LightningModule):
        def __init__(self, strength):
            super().__init__()
            self.strength = torch.nn.Parameter(torch.tensor(strength))

        def forward(self, obs):
            return obs * self.strength

        def defend(self, action):
            return action - self.strength.item()

    class Versus(Echo):
        def step(self, action):
            return super().step(Player(2.0).defend(action))

    with Evaluator(Versus, num_episodes=2, num_workers=1) as evaluator:
        print([evaluator.evaluate(Player(strength)).metrics["avg_reward"] for strength in (5.0, 7.0)])
"""


def test_an_opponent_in_the_env_may_be_of_the_scripts_own_module_class():
    assert run_forked(SCRIPT).stdout == "[3.0, 5.0]\n"
