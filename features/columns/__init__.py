"""The types of values, and the columns that hold them for a batch of requests."""
