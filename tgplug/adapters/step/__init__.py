"""A user's own training step as a model, and the way back for the state that it changes."""
