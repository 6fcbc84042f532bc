"""Benchmarks of Shardvec and of its peers, the libraries that it is compared with.

Run each one from the repository's root, as `python -m benchmarks.<name>`.
"""
