"""A worker's logs, metrics and traffic figures."""
