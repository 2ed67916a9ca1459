"""The learning loop: the collected log, and what is learnt from it."""
