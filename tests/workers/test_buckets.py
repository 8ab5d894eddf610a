import inspect

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from rlvlm.compat.torch import DEVICE_ARGUMENT
from rlvlm.weights import Weight
from rlvlm.workers.runtime.offload import Offload
from rlvlm.workers.sync.buckets import Receiver, Sender

CPU = torch.device("cpu")


def test_a_buffer_carries_any_dtypes_and_shapes_and_outlives_its_sender(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As in conda's Python.
    tensors = [torch.rand(3).bfloat16(), torch.rand(5, 7).T, torch.tensor(7), torch.rand(2) > 0.5]
    buckets = [[Weight((str(i), "tied"), tensor) for i, tensor in enumerate(tensors)]] * 4
    sender = Sender(CPU)
    opened = [Receiver(CPU).open(bucket) for bucket in sender.pack(buckets, "ipc", sends=True)]
    assert len(sender.lent) == 2
    sender.lent.clear()
    for bucket in opened:
        assert [weight.names for weight in bucket] == [weight.names for weight in buckets[0]]
        torch.testing.assert_close([weight.tensor for weight in bucket], tensors, rtol=0, atol=0)


def test_the_device_of_a_cuda_handle_is_where_we_replace_it():
    assert [*inspect.signature(rebuild_cuda_tensor).parameters][DEVICE_ARGUMENT] == "storage_device"


def test_offload_frees_a_storage_and_its_views_survive(monkeypatch):
    monkeypatch.setattr("rlvlm.workers.runtime.offload.BLOCK_BYTES", 10)
    whole, other = torch.arange(6.0), torch.ones(2)
    view = whole[2:4]
    offload = Offload(CPU, {"weights": lambda: [view, whole], "optimizer": lambda: [other]})
    offload.hold({"optimizer"})
    assert [tensor.untyped_storage().nbytes() for tensor in (whole, other)] == [0, 8]
    offload.hold(())
    offload.hold({"weights", "optimizer"})
    view += other
    assert whole.tolist() == [0, 1, 3, 4, 4, 5]

    blocks = [block.data_ptr() for block in offload.blocks["weights"]]
    offload.hold(())
    offload.hold({"weights"})
    assert whole.tolist() == [0, 1, 3, 4, 4, 5] and len(blocks) == 3
    assert [block.data_ptr() for block in offload.blocks["weights"]] == blocks
