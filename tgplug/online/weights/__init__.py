"""Which weights learn, and the steps that move them."""
