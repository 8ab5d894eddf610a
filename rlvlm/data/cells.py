"""Inspects and parses the values in a table's cells, whatever the file's format."""

import ast
import json
import math
import re
from typing import Any

from PIL import Image

#: Python's parser takes up to a kilobyte for each character outside quotes. More stays text.
_MOST_UNQUOTED = 300_000
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""")
#: The keys under which a stored tool call has its arguments.
ARGUMENT_NAMES = ("arguments", "parameters", "input", "args")


class Struct(dict):
    """A call's arguments from Arrow, which gives null for each key that only other calls have."""


def is_empty(value: Any) -> bool:
    """Tables spell a missing value as null, '', an empty list or, from pandas, NaN."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | tuple) and not value)


def unpacked(value: Any) -> Any:
    """Parses text that holds a list or dict, as JSON or pandas' repr. Other values pass as is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        is_long = len(value) > _MOST_UNQUOTED and len(_QUOTED.sub("_", value)) > _MOST_UNQUOTED
        for parse in (json.loads,) if is_long else (json.loads, ast.literal_eval):
            try:
                parsed = parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(parsed, list | dict):
                return parsed
    return value


def is_padding(value: Any) -> bool:
    """Whether it holds nothing at any depth, as `[None]`, "[]" and a struct of nulls do."""
    value = unpacked(value)
    items = list(value.values()) if isinstance(value, dict) else value
    return all(map(is_padding, items)) if isinstance(items, list | tuple) else is_empty(value)


def without_nulls(struct: dict[str, Any]) -> dict[str, Any]:
    """Drops null keys, because Arrow pads each struct in a column with the others' keys."""
    return {key: value for key, value in struct.items() if value is not None}


def unpadded(value: Any) -> Any:
    """`without_nulls`, at every depth."""
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, dict):
        return {key: unpadded(item) for key, item in without_nulls(value).items()}
    return value


def holds_media(value: Any) -> bool:
    """Whether the value is an embedded image or video, or a list of them."""
    if isinstance(value, list | tuple):
        return bool(value) and holds_media(value[0])
    if isinstance(value, dict):
        return "bytes" in value and (isinstance(value["bytes"], bytes) or "path" in value)
    if isinstance(value, str):
        return value.startswith(("data:image/", "data:video/"))
    return isinstance(value, bytes | Image.Image)


def stored_size(value: Any) -> int:
    """About how many bytes of text and files a value holds."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(stored_size, value))
    return len(value) if isinstance(value, str | bytes) else 1
