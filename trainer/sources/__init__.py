"""Decides which rows come next, and has the data workers prepare them ahead of time."""
