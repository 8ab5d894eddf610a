"""Runs transformers models on prompt groups."""
