"""Trains on the past, tests on the future, and compares."""
