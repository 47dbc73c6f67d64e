"""Results for people: the record, loggers, W&B and the terminal."""
