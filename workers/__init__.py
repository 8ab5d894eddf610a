"""Worker groups, and the engines that they run."""
