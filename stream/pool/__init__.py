"""The pool of processes that run the pipeline."""
