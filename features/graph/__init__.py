"""What a user declares: nodes, functions, tables and counters."""
