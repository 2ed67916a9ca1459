"""The stages that a request passes, each in a file of its own. `runner.py` calls them in order."""
