"""Reading trained embedding tables by key, and writing them in the formats of other tools."""
