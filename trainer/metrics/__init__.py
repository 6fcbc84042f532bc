"""Evaluation metrics, computed over a whole data set."""
