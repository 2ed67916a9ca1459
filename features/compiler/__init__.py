"""The compiler, which turns a graph into a plan of typed steps."""
