"""Which entry to evict: the leaf of a chain with the fewest expected hits for its residence."""
