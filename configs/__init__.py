"""The shipped configs, one YAML file per model."""
