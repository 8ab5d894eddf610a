"""Cutting a flat range into boxes, and reading boxes that were written in other cuts."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.workers.training.megatron import boxes
from rlvlm.workers.training.megatron.boxes import Box

pytestmark = pytest.mark.usefixtures("one_rank")


def box_of(tensor):
    return Box("tensor", tuple(tensor.shape), (0,) * tensor.ndim, tensor)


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
    monkeypatch.setattr(boxes, "LARGEST", 12)
    whole, found = torch.randn(3, 4, 5), torch.empty(41)
    boxes.write([box_of(whole)], tmp_path)
    chunks = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["tensor"].chunks
    assert max(chunk.sizes.numel() for chunk in chunks) == 10
    boxes.read(box_of(whole).cut(7, found), tmp_path, {})
    assert torch.equal(found, whole.view(-1)[7:48])


def test_boxes_that_leave_a_gap_are_refused(tmp_path):
    whole = torch.randn(3, 4)
    with pytest.raises(dcp.CheckpointException, match="parts of tensor don't add up"):
        boxes.write(box_of(whole).cut(1, whole.view(-1)[1:]), tmp_path)
