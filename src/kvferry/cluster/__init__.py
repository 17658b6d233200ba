"""Many stores as one cache: membership, placement, and what happens when a node is away."""
