"""Data workers on other nodes, which may not see the driver's files."""

import pytest
import torch

from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.workers.data import engine
from rlvlm.workers.data.client import DRIVERS_NODE, ENGINE, DataClient, data_workers
from rlvlm.workers.runtime.event_loop import wait
from tests.engines import settings_for
from tests.local import LocalWorker, get, install
from tests.rows import image_row, write_jsonl


def test_each_node_gets_workers_by_its_cores_or_a_share_of_the_total():
    assert data_workers([2, 96, 16], None) == [1, 8, 4]
    assert data_workers([2, 96, 16], 5) == [2, 2, 1] and data_workers([2, 96], 1) == [1, 0]


@pytest.fixture
def prepared(tiny, tmp_path, monkeypatch):
    """Gives a row's result and its first worker. Worker 1 is on another node."""
    install(monkeypatch)
    settings, forms = settings_for(tiny("qwen3_vl")), [engine.MEDIA]
    client = DataClient({DRIVERS_NODE: [LocalWorker()], "other": [LocalWorker()]}, forms, 9)
    for worker in client.workers:
        get(worker.start.remote(ENGINE, settings, torch.float32, forms))
    path = write_jsonl(tmp_path / "rows.jsonl", [image_row(seed) for seed in range(2)])
    rows = open_rows(str(path), settings.data, "data.train")

    def prepare(index):
        first = (preparing := client.submit_row(rows[index])).calls[0].worker
        return wait(client.wait_for_row(preparing)), first

    prepare.client, prepare.rows = client, rows
    return prepare


def test_rows_go_to_every_node_and_a_bad_row_retires_none(prepared, tmp_path):
    (tmp_path / "images1_0.png").unlink()
    found = [prepared(index) for index in (0, 1, 0, 0)]
    assert [isinstance(result, BadRow) for result, _ in found] == [False, True, False, False]
    assert "doesn't exist" in str(found[1][0]) and [worker for _, worker in found] == [0, 1, 1, 0]


def test_a_node_with_other_files_is_not_believed_nor_asked_again(prepared, monkeypatch):
    expected = get(prepared(0)[0].prompt.media)["pixel_values"]
    monkeypatch.setattr(engine, "file_stamps", lambda row: [(1, 0)])
    results, workers = zip(*(prepared(0) for _ in range(4)), strict=True)
    assert workers == (1, 0, 0, 0) and get(results[0].prompt.media)["pixel_values"].equal(expected)
    assert results[0].prompt.media.owner is results[1].prompt.media.owner


def test_a_row_that_was_handed_back_is_not_prepared_again_at_each_look(prepared, monkeypatch):
    monkeypatch.setattr(engine, "file_stamps", lambda row: [(1, 0)])
    client = prepared.client
    _, far = (client.submit_row(prepared.rows[0]) for _ in range(2))
    first, second = (wait(client.wait_for_row(far)).prompt.media for _ in range(2))
    assert first is second
