"""Live tables and counters: from a topic to Redis, and from there to a pool process."""
