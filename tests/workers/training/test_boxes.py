"""Cutting a flat range into boxes, and reading boxes that were written in other cuts."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.checksums import checksums
from rlvlm.workers.training import boxes, checkpoint_files
from rlvlm.workers.training.boxes import Box
from rlvlm.workers.training.checkpoint_files import Writer, complete

pytestmark = pytest.mark.usefixtures("one_rank")


def box_of(tensor):
    return Box("tensor", tuple(tensor.shape), (0,) * tensor.ndim, tensor)


def write(parts, folder):
    return complete(folder, [Writer(parts, folder, 0, 0).file.result()])


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_a_flat_range_becomes_a_few_boxes_that_hold_exactly_it(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    values = whole.view(-1)[start:stop]
    assert len(list(box_of(whole).cut(start, values))) < 2 * len(shape)
    largest, found = data.draw(st.integers(1, whole.numel())), []
    for box in box_of(whole).cut(start, values, largest):
        region = tuple(slice(at, at + n) for at, n in zip(box.offsets, box.data.shape, strict=True))
        assert torch.equal(whole[region], box.data) and box.data.numel() <= largest
        found += box.data.flatten().tolist()
    assert found == values.tolist()


def test_a_large_tensor_is_stored_in_small_boxes_and_any_range_reads_back(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "LARGEST", 12)
    whole, found = torch.randn(3, 4, 5), torch.empty(41)
    write([box_of(whole)], tmp_path)
    chunks = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["tensor"].chunks
    assert max(chunk.sizes.numel() for chunk in chunks) == 10
    boxes.read(box_of(whole).cut(7, found), tmp_path, {})
    assert torch.equal(found, whole.view(-1)[7:48])


def test_boxes_that_leave_a_gap_are_refused(tmp_path):
    whole = torch.randn(3, 4)
    with pytest.raises(ValueError, match="parts of tensor don't add up"):
        write(box_of(whole).cut(1, whole.view(-1)[1:]), tmp_path)


def test_the_checksums_made_on_the_way_are_those_of_the_files(tmp_path):
    found = write([box_of(torch.randn(30, 4))], tmp_path)
    assert found == checksums(tmp_path, [path.name for path in tmp_path.iterdir()])
