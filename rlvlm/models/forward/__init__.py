"""The forward pass of a transformers model over a batch of groups."""
