"""One suite for each seam, which runs over all its implementations."""
