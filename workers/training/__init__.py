"""Engines that compute log-probs and updates. They import no Ray."""
