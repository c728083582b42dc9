"""What a back end supplies, and the collective primitives with their derivative rules."""
