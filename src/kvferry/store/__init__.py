"""The store: an agent with tiers and no engine, and its client."""
