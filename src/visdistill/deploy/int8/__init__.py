"""Turning an exported graph into an int8 one that keeps its accuracy."""
