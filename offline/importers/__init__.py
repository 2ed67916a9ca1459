"""Other formats, turned into data directories."""
