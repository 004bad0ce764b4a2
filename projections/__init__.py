"""The pure core: events, evolve and decide. No I/O, clock or randomness."""
