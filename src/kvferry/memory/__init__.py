"""Host memory: describing it, sharing it between processes, and copying it."""
