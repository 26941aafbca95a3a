"""Finds a model's layers, pairs them across models, and reads their outputs."""
