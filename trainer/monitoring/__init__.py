"""Observability of a run: progress output, logs, TensorBoard, profiler traces and the report."""
