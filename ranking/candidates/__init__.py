"""The choice of a request's candidates among what its sources have found."""
