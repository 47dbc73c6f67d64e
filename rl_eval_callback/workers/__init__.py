"""Who plays: this process, local workers or Ray actors. A worker gets a copy of the policy, or only steps envs.

A `Worker` sends requests through a `Channel`, which is a pipe or a Ray actor, to a `Host` in the other process. A
`PolicyHost` plays whole episodes. An `EnvHost` only steps envs, which the loop sees as one more `EnvBatch`. Both build
their envs from a blueprint: the envs' sources and the settings that their code reads. A `PolicyHost` also gets a
snapshot of the `Agent`. One kind of `Supervisor` starts and replaces both.

The names in their code say what a blueprint and a snapshot hold. An attribute that a snapshot misses fails loudly in
the worker. A module's settings are replaced only if one of them differs in the worker. A `scout` process then builds
the env once, to see which of them the env sets itself.
"""
