"""Finds, checks and decodes a row's images and videos."""
