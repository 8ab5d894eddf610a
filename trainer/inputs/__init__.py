"""The model, data and rewards that a user brings, checked before any worker starts."""
