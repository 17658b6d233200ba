"""Links carry out plans, and know nothing of tokens."""
