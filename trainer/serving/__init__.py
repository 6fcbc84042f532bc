"""The serving export, and the `Scorer` that runs it without torch."""
