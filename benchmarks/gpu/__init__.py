"""The benchmarks for one GPU."""
