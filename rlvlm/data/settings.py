"""The `data` group of the settings."""

from dataclasses import dataclass
from typing import Any


@dataclass
class DataSettings:
    #: The training rows.
    train: Any = None
    #: The validation rows, in the same forms.
    val: Any = None
    #: The longest prompt, in tokens, after images and video are expanded.
    max_prompt_tokens: int = 4096
    #: `error` stops at a bad row; `skip` counts it, lists it and goes on.
    on_bad_row: str = "error"
    #: Whether each epoch takes the rows in a new order.
    shuffle: bool = True
    #: Processes that decode and tokenise rows. Null is one for every four cores, 1 to 8.
    workers: int | None = None
