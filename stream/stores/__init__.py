"""The stores of packages and counters. A folder or a URL is the source of truth, and Redis is a cache of it."""
