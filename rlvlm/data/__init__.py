"""Reads rows, and decodes their images and video."""
