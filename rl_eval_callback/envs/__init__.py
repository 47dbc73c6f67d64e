"""Build, seed and step envs. The loop sees an `EnvBatch`. That holds `FreshEnvs`, each behind an `Adapter`."""
