"""The `reward` group of the settings."""

from dataclasses import dataclass, field


@dataclass
class RewardSettings:
    #: Built-in names, `file.py:name` or `module:name`.
    functions: list[str] = field(default_factory=lambda: ["accuracy"])
