"""Ways to save memory. Each applies to modules and parameters, and knows nothing of any model family."""
