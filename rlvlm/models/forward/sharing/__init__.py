"""Runs packed groups through a model: each prompt once, on one rank or split between several."""
