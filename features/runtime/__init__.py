"""The runtime, which runs a plan over a batch of requests."""
