"""A judge that the run serves itself."""
