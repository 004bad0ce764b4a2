"""Count hits and read bounces."""
