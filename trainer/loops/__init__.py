"""The built-in training loops. They use only the public calls of `rlvlm.Session`."""
