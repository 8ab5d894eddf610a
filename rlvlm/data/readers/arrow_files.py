"""Reads Parquet, saved datasets and the Hub through `datasets`, which memory-maps them."""

import glob
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlvlm.errors import UserError


class DatasetTable:
    def __init__(self, dataset: Any) -> None:
        # The Arrow format leaves media undecoded, but it would skip a user's `set_transform`.
        self._transformed = dataset.format["type"] == "custom"
        self._dataset = dataset if self._transformed else dataset.with_format("arrow")
        self._features = dataset.features

    def __len__(self) -> int:
        return len(self._dataset)

    def record(self, i: int) -> dict[str, Any]:
        if self._transformed:
            return self._dataset[i]
        return _with_json(self._dataset[i].to_pylist()[0], self._features)

    def line(self, i: int) -> None:
        return None


def _with_json(value: Any, feature: Any) -> Any:
    """Parses the `Json` features, in which `datasets` stores values of mixed types as text."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _with_json(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_json(item, feature.feature) for item in value]
    if isinstance(value, str) and type(feature).__name__ == "Json":
        # datasets 5.2 stores the text 007 unquoted and parses it as 7. `json` leaves it as text.
        with suppress(ValueError):
            return json.loads(value)
    return value


def read_parquet(path: Path) -> DatasetTable:
    with _quiet_datasets("it can't be read as Parquet") as datasets:
        import pyarrow.parquet

        with path.open("rb") as file:
            if pyarrow.parquet.read_metadata(file).num_rows == 0:
                return DatasetTable(datasets.Dataset.from_dict({}))
        return DatasetTable(datasets.Dataset.from_parquet(glob.escape(str(path))))


def read_saved(folder: Path, split: str | None) -> DatasetTable:
    with _quiet_datasets("it can't be read as a saved dataset") as datasets:
        saved = datasets.load_from_disk(str(folder))
    if not isinstance(saved, dict):
        if split:
            raise UserError(f"it has no splits. Remove @{split}.")
        return DatasetTable(saved)
    if split is None and len(saved) == 1:
        (split,) = saved
    if split not in saved:
        raise UserError(f"its splits are {', '.join(saved)}. Name one, as in {folder}@SPLIT.")
    return DatasetTable(saved[split])


def read_hub(name: str, config: str | None, split: str) -> DatasetTable:
    with _quiet_datasets("it isn't a local path, and the Hub didn't give it") as datasets:
        return DatasetTable(datasets.load_dataset(name, config, split=split))


@contextmanager
def _quiet_datasets(failure: str) -> Iterator[Any]:
    """Yields `datasets` with its progress bars and logs off. Any error becomes a UserError."""
    import datasets  # This import takes seconds, and text files don't need it.

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(logging.CRITICAL)
    try:
        yield datasets
    except Exception as error:  # Arrow, fsspec and the Hub client share no narrower class.
        raise UserError(f"{failure}: {error.__cause__ or error}") from None
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
