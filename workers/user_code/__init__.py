"""Runs users' rewards, tools and environments in processes apart from the driver."""
