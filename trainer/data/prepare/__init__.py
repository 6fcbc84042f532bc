"""Conversion of raw files into prepared data.

`cache` decides whether preparation must run. `tabular` and `text` then run the same three stages,
each on all ranks:

1. Staging parses the files and encodes them into chunks in the scratch directory.
2. The keys of all chunks are merged into one vocabulary per table.
3. `ChunkWriter` replaces the keys by ids, and concatenates the chunks into each split's arrays.
"""
