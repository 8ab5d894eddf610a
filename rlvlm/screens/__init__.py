"""Environments that the model sees as pictures: Gymnasium's, and web pages."""
