"""Runs a trace of requests through the store's own eviction, to tell how much memory pays."""
