"""Paths, atomic writes, file locks and object storage."""
