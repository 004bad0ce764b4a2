"""The daemon's loops, one to a file."""
