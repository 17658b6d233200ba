"""kvferry beside its peers and the machine's limits. docs/performance.md says how to run it."""
