"""Build, seed and step envs. The loop sees an `EnvBatch`, which holds `Copies` of the env, each behind an `Adapter`."""
