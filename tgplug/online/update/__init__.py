"""The parts of an update: its periods, the choice of weights to serve, and its rehearsal."""
