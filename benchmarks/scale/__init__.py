"""Whether time and memory grow faster than the work, and whether saves delay hand-offs."""
