"""Adapters that translate between an engine and the cache layer."""
