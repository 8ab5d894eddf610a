"""Moves the actor's weights to the rollout engines."""
