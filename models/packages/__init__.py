"""A package's format, and the checks that it fits the code."""
