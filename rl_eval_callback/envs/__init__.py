"""Build, seed and step envs.

An `EnvSource` builds envs, and `opening` decides whether they are played one by one or as one batch. The loop sees only
the resulting `EnvBatch`. That keeps its envs in `Slots`, each behind an `Adapter` for its library, and has `starts`
reset them. An env's "layers" are its wrappers and, innermost, its "core".
"""
