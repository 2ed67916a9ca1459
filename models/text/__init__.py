"""Pretrained text models, as built-ins of a feature graph."""
