"""Addresses and MIME."""
