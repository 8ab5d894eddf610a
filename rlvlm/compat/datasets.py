"""datasets 5.2 stores the text 007 unquoted in a `Json` feature, and then parses it as 7."""

import json
from contextlib import suppress
from typing import Any


def with_json(value: Any, feature: Any) -> Any:
    """Parses the `Json` features, in which `datasets` stores values of mixed types as text."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: with_json(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [with_json(item, feature.feature) for item in value]
    if isinstance(value, str) and type(feature).__name__ == "Json":
        with suppress(ValueError):  # `json` refuses 007, which therefore stays text.
            return json.loads(value)
    return value
