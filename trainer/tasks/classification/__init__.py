"""Models that assign one or more classes to each row."""
