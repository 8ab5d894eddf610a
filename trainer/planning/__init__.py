"""Predicts what a run needs, by running its engines on fake GPUs."""
