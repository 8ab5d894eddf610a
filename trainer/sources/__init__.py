"""Where the loop's groups come from."""
