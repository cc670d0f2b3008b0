"""The parts of an update: what arrives, the periods it sees, the weights to serve, rehearsals."""
