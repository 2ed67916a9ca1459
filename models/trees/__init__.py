"""The compiled scorers of trees, which give their libraries' scores for less CPU."""
