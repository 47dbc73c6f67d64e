"""Results for people: loggers, W&B and the terminal."""
