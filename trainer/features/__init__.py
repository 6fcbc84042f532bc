"""The feature schema, and the one path from a raw value to an id, a number or a time."""
