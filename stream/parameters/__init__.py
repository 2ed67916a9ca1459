"""What should be served, and how a change reaches the workers."""
