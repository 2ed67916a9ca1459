"""The consumers that keep live data in Redis current."""
