"""Play episodes: the plan of who plays which, the one loop, its observers, and the player that holds them together."""
