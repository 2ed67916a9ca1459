"""The tools that read and test a running system from outside: `status`, `tail`, `dead-letters`, `load` and searches."""
