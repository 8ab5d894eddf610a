"""Reads a model's folder: which files it has, and the tensors and adapter in them."""
