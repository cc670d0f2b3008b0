"""What the calls cost in time and memory."""
