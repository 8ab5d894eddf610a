"""The workers that decode and tokenise rows and observations."""
