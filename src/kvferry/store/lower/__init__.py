"""What the tiers below memory have in common."""
