"""Single-device building blocks: embeddings, MLPs, encoders, towers and losses."""
