"""Computes features over a log, each example seeing only its past, here or on other processes."""
