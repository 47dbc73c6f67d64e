"""The callback, and what it takes to be right under a Trainer."""
