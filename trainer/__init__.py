"""Config, data, models and the training loop."""
