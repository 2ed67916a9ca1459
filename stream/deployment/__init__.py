"""The desired state of each algorithm, and how a change to it reaches the workers."""
