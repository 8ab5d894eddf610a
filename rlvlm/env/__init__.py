"""Tools and environments: what the policy acts on between its turns."""
