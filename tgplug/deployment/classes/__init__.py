"""A deployed node classifier."""
