"""Algorithms as users declare them, and the loader of their code."""
