"""Where packages are kept: a folder, which is the source of truth, and Redis, which workers read."""
