"""The generator of a first algorithm from what a data directory holds."""
