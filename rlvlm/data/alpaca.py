"""Reads Alpaca's `instruction`, `input` and `output`, and Dolly's names for the last two."""

import json
from collections.abc import Collection
from typing import Any

from rlvlm.data.cells import holds_media, is_empty
from rlvlm.data.columns import ABSENT, INPUTS, INSTRUCTION, folded, lookup
from rlvlm.data.extras import unread


def prompt_of(record: dict[str, Any], column: str, taken: Collection[str]) -> Any:
    """The prompt in `column`. An instruction and its input are joined, on lines of their own.

    `taken` names the columns that have another use, such as in the prompt's template.
    """
    if folded(column) not in (INSTRUCTION, *INPUTS) or lookup(record, INSTRUCTION) is ABSENT:
        return lookup(record, column)
    skipped = set(map(folded, taken)) - {folded(column)}
    cells = {name: lookup(record, name) for name in (INSTRUCTION, *INPUTS) if name not in skipped}
    cells = {name: cell for name, cell in cells.items() if not (cell is ABSENT or is_empty(cell))}
    if len(cells) == 1:
        return lookup(record, column)
    return "\n".join(_text(name, cell) for name, cell in cells.items())


def _text(name: str, cell: Any) -> str:
    if holds_media(cell):
        raise unread(name, f"its column {name} holds media. Name it with data.columns.images")
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)
