"""The data pipeline: input files to memory-mapped arrays, and those arrays to batches."""
