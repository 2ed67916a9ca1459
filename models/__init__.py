"""Messages and codecs, algorithms, scorers, packages and their stores."""
