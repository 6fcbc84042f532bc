"""How each family of models is trained and scored on any number of ranks."""
