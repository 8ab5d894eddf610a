"""Takes a group from its prompt to its episodes and their rewards."""
