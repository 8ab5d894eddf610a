"""Tools and environments: what the policy acts on between its turns."""

from rlvlm.env.interface import InvalidAction

__all__ = ["InvalidAction"]
