"""Training on links: batches, negatives, losses, and `fit`."""
