"""Serving: Kafka in, Faust agents, a process pool, Kafka out; and publishing and clients."""
