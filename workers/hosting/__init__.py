"""Processes that run users' code, apart from the driver."""
