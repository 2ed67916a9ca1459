"""Where packages are kept: a folder or a URL, which is the source of truth, and Redis, which workers read."""
