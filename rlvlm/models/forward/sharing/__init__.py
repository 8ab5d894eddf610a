"""Runs packed trees through a model: each node once, on one rank or split between several."""
