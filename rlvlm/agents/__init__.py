"""Users' own agents, and the OpenAI-compatible endpoint through which they call the policy."""
