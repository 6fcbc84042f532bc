"""Sharded checkpoints that load on any number of ranks. docs/checkpoints.md gives the format."""
