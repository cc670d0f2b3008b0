"""What it costs to run a deployment, and what it survives."""
