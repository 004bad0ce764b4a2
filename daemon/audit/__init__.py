"""Sealing, replay, export and verification."""
