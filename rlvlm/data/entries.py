"""The entries of `data.train` and `data.val`, each of which may have settings of its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from rlvlm.data.columns import ABSENT, lookup, names_for
from rlvlm.errors import UserError, require
from rlvlm.redaction import redact
from rlvlm.settings.data import DataSettings


@dataclass(frozen=True)
class Entry:
    #: A name such as a file's, or from Python the rows themselves.
    path: Any
    #: The `data_source` of its rows that have none.
    name: str | None = None
    #: These replace the run's. An empty text is none at all.
    prompt_template: str | None = None
    system_prompt: str | None = None
    #: The most pixels in each image and frame.
    max_pixels: int | None = None

    def settings(self, run: DataSettings) -> DataSettings:
        of_entry: dict[str, Any] = {
            k: getattr(self, k) for k in ("prompt_template", "system_prompt")
        }
        return replace(run, **{key: value for key, value in of_entry.items() if value is not None})


def entries_of(source: Any, settings: DataSettings, key: str) -> list[Entry]:
    """A list of rows, or a Dataset, is one entry."""
    if not isinstance(source, list | tuple) or not source:
        return [Entry(source)]
    if all(isinstance(item, dict) for item in source):
        is_setting = source is settings.train or source is settings.val
        prompts = (lookup(source[0], name) for name in names_for("prompt", settings.columns))
        if not is_setting or any(prompt is not ABSENT for prompt in prompts):
            return [Entry(source)]
    elif not all(_is_source(item) or _has_path(item) for item in source):
        return [Entry(source)]
    return [_entry(item, settings, f"{key}[{index}]") for index, item in enumerate(source)]


def labels_of(entries: Sequence[Entry]) -> list[str]:
    """What to call each in the metrics: its name, its file's, or if those repeat its path."""
    paths = [redact(str(e.path if is_named(e.path) else i)) for i, e in enumerate(entries)]
    stems = [Path(path).stem for path in paths]
    return [
        entry.name or (stem if stems.count(stem) == 1 and "*" not in stem else path)
        for entry, stem, path in zip(entries, stems, paths, strict=True)
    ]


def is_named(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def check_entries(settings: DataSettings) -> None:
    entries_of(settings.val, settings, "data.val")
    if settings.train is not None:
        require_a_weight_each(settings, len(entries_of(settings.train, settings, "data.train")))


def require_a_weight_each(settings: DataSettings, entries: int) -> None:
    fits = settings.weights is None or len(settings.weights) == entries
    each = f"a number for each entry of data.train, which has {entries}"
    require("data.weights", settings.weights, fits, each)


def _is_source(item: Any) -> bool:
    is_rows = isinstance(item, list) and all(isinstance(row, dict) for row in item)
    return is_named(item) or is_rows or hasattr(item, "features")


def _has_path(item: Any) -> bool:
    return isinstance(item, dict) and "path" in item


def _entry(item: Any, settings: DataSettings, key: str) -> Entry:
    if not isinstance(item, dict):
        return Entry(item)
    known = [known_field.name for known_field in fields(Entry)]
    for name in sorted(map(str, item.keys() - known)):
        raise UserError(f"There is no setting {key}.{name}. An entry has {', '.join(known)}.")
    require(f"{key}.path", item.get("path"), _is_source(item.get("path")), "a file or a Hub id")
    entry = Entry(**item)
    for name in ("name", "prompt_template", "system_prompt"):
        require(f"{key}.{name}", item.get(name), isinstance(item.get(name), str | None), "text")
    pixels = entry.max_pixels
    fits = pixels is None or (type(pixels) is int and pixels > 0)
    require(f"{key}.max_pixels", pixels, fits, "a whole number above 0")
    try:
        entry.settings(settings).templates()
    except UserError as error:
        raise UserError(str(error).replace("data.", f"{key}.", 1)) from None
    return entry
