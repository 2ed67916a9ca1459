"""The built-in transformations."""
