"""The training step that all models with dense layers share."""
