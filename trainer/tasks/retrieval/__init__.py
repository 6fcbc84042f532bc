"""Models that retrieve items from a catalog: two towers, and next-item sequence models."""
