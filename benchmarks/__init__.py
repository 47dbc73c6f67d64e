"""Speed, beside the other evaluators. `docs/performance.md` gives the method and the figures."""
