"""The training of models, and the making of packages and datasets."""
