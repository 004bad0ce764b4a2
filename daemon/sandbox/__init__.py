"""Fault-injecting providers that count what they accept."""
