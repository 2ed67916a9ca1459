"""The Python functions that notebooks call, and that the command line is a layer over."""
