"""Logs and importers, training, and building packages."""
