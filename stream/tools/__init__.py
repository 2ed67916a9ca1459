"""Reads and tests a running system from outside."""
