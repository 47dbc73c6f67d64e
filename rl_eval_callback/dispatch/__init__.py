"""Hand an evaluation to whoever plays it, and collect its score."""
