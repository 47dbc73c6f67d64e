"""From Python 3.14, an unquoted annotation may name what only a type checker imports."""

import sys

import pytest

from tests.processes import run_script

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def test_annotations_are_read_without_being_evaluated():
    script = """
        from typing import TYPE_CHECKING
        import torch
        from rl_eval_callback import evaluate
        from tests.fakes import Echo

        if TYPE_CHECKING:
            from gymnasium import Env
            from tensordict import TensorDict

        def make(value: float = 2.0) -> Env:
            return Echo(value)

        class Policy(torch.nn.Module):
            last: TensorDict

            def forward(self, inputs: TensorDict, deterministic: bool = False) -> TensorDict:
                return inputs.set("action", inputs["obs"] * 3 * deterministic)

        if __name__ == "__main__":
            print([evaluate(Policy(), make, num_episodes=1, num_workers=n).returns.item() for n in (0, 1)])
    """
    assert run_script(script).stdout.strip() == "[6.0, 6.0]"
