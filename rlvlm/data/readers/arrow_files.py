"""Reads Parquet, saved datasets and the Hub as Arrow, which leaves their media undecoded."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rlvlm.compat.datasets import quiet_datasets, with_json
from rlvlm.data.cells import ARGUMENT_NAMES, Struct
from rlvlm.data.readers.tables import Entries, Spool, Table, about
from rlvlm.errors import UserError
from rlvlm.settings.data import DataSettings

_BATCH = 64  # Rows that are in memory at once.


def read_dataset(dataset: Any) -> Table:
    if dataset.format["type"] == "custom":  # The Arrow format would skip a user's `set_transform`.
        return Table(dataset)
    arrow = dataset.with_format("arrow")
    return Table(_InArrow(arrow), _parser(arrow[:0].schema))


def read_parquet(path: Path, spool: Spool, settings: DataSettings) -> Table:
    import pyarrow.parquet

    with path.open("rb") as raw, about("it can't be read as Parquet", Exception):
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        with suppress(pyarrow.ArrowException):  # A batch of huge rows may pass Arrow's 2 GB.
            return _copy(file.iter_batches(_BATCH, use_threads=False), file.schema_arrow, spool)
        return _copy(file.iter_batches(1, use_threads=False), file.schema_arrow, spool)


def read_saved(folder: Path, split: str | None, spool: Spool) -> Table:
    if not any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
        fix = f"Name its files with a glob, as in '{folder}/*.parquet'"
        raise UserError(f"this folder isn't a saved dataset. {fix}.")
    with about("it can't be read as a saved dataset", Exception), quiet_datasets() as datasets:
        saved = datasets.load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {None: saved}
    if not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        fix = f"its splits are {', '.join(map(str, splits))}. Name one, as in {folder}@SPLIT."
        raise UserError(f"it has no splits. Remove @{split}." if None in splits else fix)
    return _copy(splits[split].data.to_batches(_BATCH), splits[split].data.schema, spool)


def read_hub(name: str, config: str | None, split: str) -> Table:
    failure = "it isn't a local path, and the Hub didn't give it"
    # Arrow, fsspec and the Hub client share no narrower class of error.
    with about(failure, Exception), quiet_datasets() as datasets:
        return read_dataset(datasets.load_dataset(name, config, split=split))


def _copy(batches: Iterable[Any], schema: Any, spool: Spool) -> Table:
    if twice := [name for name in schema.names if schema.names.count(name) > 1]:
        raise UserError(f"it has the column {twice[0]!r} twice.")
    records = ((0, record) for batch in batches for record in batch.to_pylist())
    return spool.copy(records, _parser(schema))


def _parser(schema: Any) -> Callable[[Any], Any]:
    has_arguments = any(f"{name}: struct<" in str(schema.types) for name in ARGUMENT_NAMES)
    return partial(_with_structs if has_arguments else with_json, kind=schema)


def _with_structs(value: Any, kind: Any) -> Any:
    """`with_json`, and marks the arguments whose nulls may be Arrow's own."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_structs(item, kind.value_type) for item in value]
    if not (isinstance(value, dict) and hasattr(kind, "names")):
        return with_json(value, kind)
    fields = {}
    for field in kind:
        stored = value[field.name]
        fields[field.name] = _with_structs(stored, field.type)
        if field.name in ARGUMENT_NAMES and isinstance(stored, dict):
            fields[field.name] = Struct(fields[field.name])
    return fields


class _InArrow(Entries):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, i: int) -> Any:
        return self._dataset[i].to_pylist()[0]

    def pickles(self) -> Iterator[bytes]:
        for start in range(0, len(self), _BATCH):
            yield from map(pickle.dumps, self._dataset[start : start + _BATCH].to_pylist())
