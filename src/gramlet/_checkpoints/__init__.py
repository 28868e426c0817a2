"""Find the tables of a checkpoint and read ranges of their rows."""
