"""The PPO example under LightningCLI, which needs `pip install "jsonargparse[signatures]"`.

python -m examples.ppo_cli fit --config examples/ppo.yaml
"""

from lightning.pytorch.cli import LightningCLI

from examples.ppo import PPO

if __name__ == "__main__":
    LightningCLI(PPO)
