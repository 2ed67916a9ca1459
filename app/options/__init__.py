"""The options of the offline functions. Each is declared once, for Python and for the command line.

These modules import little, so that `--help` is quick.
"""
