"""datasets 5.2 has no quiet option for one call, and it parses a `Json` feature's text 007 as 7."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def quiet_datasets() -> Iterator[Any]:
    """Yields `datasets` with its progress bars and logs off."""
    import datasets  # This import takes seconds, and most sources don't need it.

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(logging.CRITICAL)
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()


def with_json(value: Any, kind: Any) -> Any:
    """Parses the mixed types that `datasets` stores as text. `kind` is an Arrow type or schema."""
    if isinstance(value, dict) and hasattr(kind, "names"):
        return {field.name: with_json(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [with_json(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):  # `json` refuses 007, which therefore stays text.
            return json.loads(value)
    return value
