"""Top-k search with exclusions and tie-breaking, shared by training and serving, without torch."""
