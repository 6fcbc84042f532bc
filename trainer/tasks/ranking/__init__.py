"""Click models, which score a row."""
