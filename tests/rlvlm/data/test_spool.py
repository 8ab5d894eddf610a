"""Files that are large, many, or changed while their rows are in use."""

import json
import os
import resource
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import datasets
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import UserError
from rlvlm.settings.data import DataSettings

FORMATS = pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "saved"])
OLD, NEW = ["old 1", "old 2"], ["new 1", "new 2"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def write(name, prompts):
    records = [{"prompt": prompt} for prompt in prompts]
    if name == "saved":
        datasets.Dataset.from_list(records).save_to_disk(name)
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name, compression="none")
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(records))
    else:
        lines = ["prompt", *prompts] if name.endswith(".csv") else map(json.dumps, records)
        Path(name).write_text("\n".join(lines))


def rewrite_unnoticed(name):
    """Changes OLD to NEW in place, and keeps each file's size and time."""
    for file in Path(name).glob("*.arrow") if name == "saved" else [Path(name)]:
        before = file.stat()
        file.write_bytes(file.read_bytes().replace(b"old ", b"new "))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def opened(name):
    return open_rows(name, DataSettings(), "data.train")


def prompts(rows):
    return [row.prompt for row in rows]


@FORMATS
def test_a_touched_rewritten_or_removed_file_goes_on(name):
    write(name, OLD)
    rows = opened(name)
    os.utime(name, (1, 1))
    assert prompts(rows) == OLD
    write(name, OLD)
    assert prompts(rows) == OLD
    (shutil.rmtree if name == "saved" else os.unlink)(name)
    assert prompts(rows) == OLD


@FORMATS
def test_a_change_reaches_the_next_run_and_not_this_one(name):
    write(name, OLD)
    rows = opened(name)
    rewrite_unnoticed(name)
    assert (prompts(rows), prompts(opened(name))) == (OLD, NEW)


def test_a_file_that_changes_while_it_is_opened_is_read_again(monkeypatch):
    write("a.jsonl", ["old " + "x" * 10_000] * 20)
    spooled = tempfile.SpooledTemporaryFile.write

    def meanwhile(file, data):
        if b"old " in Path("a.jsonl").read_bytes():
            rewrite_unnoticed("a.jsonl")
        return spooled(file, data)

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", meanwhile)
    assert prompts(opened("a.jsonl")) == ["new " + "x" * 10_000] * 20


def test_many_shards_hold_no_file_descriptors():
    for number in range(100):
        write(f"{number:03}.{'parquet' if number % 2 else 'jsonl'}", [str(number)])
    before = psutil.Process().num_fds()
    rows = opened("0*")
    assert psutil.Process().num_fds() <= before + 1
    assert prompts(rows) == [str(number) for number in range(100)]


def test_a_large_file_is_not_held_in_memory():
    Path("a.jsonl").write_text((json.dumps({"prompt": "x" * 100_000}) + "\n") * 600, "utf-16")
    tracemalloc.start()
    try:
        rows = opened("a.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 and rows[599].prompt == "x" * 100_000
    assert os.listdir() == ["a.jsonl"]  # noqa: PTH208


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_full_disk_is_named(name, tmp_path, monkeypatch):
    write(name, ["x" * 1_000_000] * 40)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (35_000_000, limits[1]))
    try:
        with pytest.raises(UserError, match=f"{name}.* File too large.*{tmp_path}.*TMPDIR"):
            opened(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.extra
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("count", [23, 2300])
def test_one_parquet_row_group_of_over_2_gb(nested, count):
    image = bytes(2_300_000_000 // count)
    record = {"prompt": "a", "images": [{"bytes": image, "path": "a.png"}] if nested else image}
    table = pyarrow.concat_tables([pyarrow.Table.from_pylist([record])] * count)
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=count, write_statistics=False)
    assert pyarrow.parquet.read_metadata("a.parquet").num_row_groups == 1
    rows = opened("a.parquet")
    assert len(rows) == count and rows[count - 1].images == [image]
