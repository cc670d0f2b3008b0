"""From bytes to columns of ids, times and numbers."""
