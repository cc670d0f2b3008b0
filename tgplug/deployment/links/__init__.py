"""A deployed link model."""
