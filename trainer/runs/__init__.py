"""The directory of a run, its mirror, and what its checkpoints record."""
