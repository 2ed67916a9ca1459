"""Writes a first algorithm from what a data directory holds."""
