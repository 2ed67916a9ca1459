"""The readers of a data directory: its log, its tables, and files as people save them."""
