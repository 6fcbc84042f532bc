"""Running a model: training, resuming, warm starts and scoring."""
