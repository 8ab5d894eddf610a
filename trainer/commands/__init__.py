"""One module for each `rlvlm` command."""
