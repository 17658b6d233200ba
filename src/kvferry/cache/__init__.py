"""Saving, loading and handing off a prefix of tokens, for any engine."""
