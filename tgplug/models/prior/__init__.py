"""`RecencyPrior`: signals read from the history, and the small networks that weigh them."""
