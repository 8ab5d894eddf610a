"""Plays episodes, and runs their tools and environments."""
