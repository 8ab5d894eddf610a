"""The built-in rewards that compare a completion with its row's answer."""
