"""Process groups, sharded tables and checkpoints, independent of any model or data format."""
