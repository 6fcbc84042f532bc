"""Inference of a schema from the settings, a sample of the rows and the source run."""
