"""Defaults that the command line shows in its help, without importing torch."""

EPOCHS = 4
KEEP = 5
MOST_CLASSES = 10_000
