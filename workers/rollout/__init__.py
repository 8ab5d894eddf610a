"""Engines that sample completions. They import no Ray."""
