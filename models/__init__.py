"""What is learnt: the model libraries, the compiled scorers, text models, and the package's format."""
