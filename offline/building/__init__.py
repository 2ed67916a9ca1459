"""Makes packages, and the data for models that are trained elsewhere."""
