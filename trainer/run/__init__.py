"""A run's folder, checkpoints, validation, and what stops it."""
