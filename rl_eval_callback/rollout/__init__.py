"""Play episodes: the plan of who plays which, the one loop, its observers, and the player that holds them together.

Start reading at `loop`. An `EnvBatch` resets and steps the envs, an actor turns each `Step` into actions, and every
`Observer` sees each `Step`. Workers, ranks and the background differ only in which `Shard` of the episodes a `Player`
is given.
"""
