"""One update: the periods that it sees, the training, and the choice of weights to serve."""
