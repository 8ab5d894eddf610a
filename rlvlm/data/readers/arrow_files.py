"""Reads Parquet, saved datasets and the Hub through `datasets`, which memory-maps them."""

import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlvlm.compat.datasets import with_json
from rlvlm.data.readers.tables import Table
from rlvlm.errors import UserError


class DatasetTable(Table):
    def __init__(self, dataset: Any) -> None:
        # The Arrow format leaves media undecoded, but it would skip a user's `set_transform`.
        self._transformed = dataset.format["type"] == "custom"
        super().__init__(dataset if self._transformed else dataset.with_format("arrow"))
        self._features = dataset.features

    def record(self, i: int) -> dict[str, Any]:
        if self._transformed:
            return self._entries[i]
        return with_json(self._entries[i].to_pylist()[0], self._features)


def read_parquet(path: Path) -> DatasetTable:
    with _quiet_datasets("it can't be read as Parquet") as datasets:
        import pyarrow.parquet

        with path.open("rb") as file:
            if pyarrow.parquet.read_metadata(file).num_rows == 0:
                return DatasetTable(datasets.Dataset.from_dict({}))
        return DatasetTable(datasets.Dataset.from_parquet(glob.escape(str(path))))


def read_saved(folder: Path, split: str | None) -> DatasetTable:
    if not any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
        raise UserError(
            "this folder isn't a saved dataset. Name its files with a glob, "
            f"as in '{folder}/*.parquet'."
        )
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
