"""Checks that run the user's code to test the set-up. Each file answers one question; `docs/checks.md` lists them.

The core reaches them through `of_policies` and `of_envs`. The others compare with training, which
`lightning/listener.py` watches:

| File | Job |
|---|---|
| `recording/` | Records one training step: the first layer's inputs, and the tensors that left torch, without noise |
| `acts_as_training`, `same_action`, `clipping`, `loop_actions` | Compare that record with what we would have done |
| `added_noise`, `slope` | For noise that we cannot take out: test whether training's values are ours plus noise |
| `same_env` | Compares a new env with training's |
"""
