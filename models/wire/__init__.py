"""The messages, their limits, and their encoding."""
