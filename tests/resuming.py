"""Compares checkpoints, and a resumed engine with an unbroken one."""

import torch
import torch.distributed.checkpoint as dcp

from rlvlm.algorithm.updates import add_advantages
from rlvlm.models.spec import ModelSpec
from tests.engines import MAX_TOKENS, made_up_rollout
from tests.oracle import relative_error
from tests.rows import mixed_rows


def stored(folder):
    """The tensors of either engine's checkpoint: the weights, and each of Adam's moments."""
    listed = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    sized = {name: entry for name, entry in listed.items() if hasattr(entry, "size")}
    tensors = {name: torch.empty(entry.size) for name, entry in sized.items()}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    kinds = {"weights": {}, "exp_avg": {}, "exp_avg_sq": {}}
    for name, tensor in tensors.items():
        kinds[next((k for k in kinds if f"{k}." in name), "weights")][name] = tensor
    assert all(kinds.values())
    return kinds


def assert_resumes(start_first, start_second, folder, tolerance=1e-5):
    def update(group, seed):
        spec = ModelSpec(group.setup.model)
        batch = made_up_rollout(spec, mixed_rows(spec.adapter.modalities() - {"video"}), seed=seed)
        group.update(add_advantages(batch, group.setup.algorithm, MAX_TOKENS), 1e-2)

    def save(group, name):
        (folder / name).mkdir()
        checked = sorted(group.save_checkpoint(folder / name))
        assert checked == sorted(path.name for path in (folder / name).iterdir())
        return stored(folder / name)

    first = start_first()
    save(first, "before any update")
    update(first, 0)
    update(first, 1)
    before = save(first, "saved")["weights"]
    update(first, 2)
    expected = save(first, "unbroken")

    second = start_second()
    second.load_checkpoint(folder / "saved", 2)
    for parts in ((), {"weights"}, {"weights", "optimizer"}):
        second.hold(parts)
    update(second, 2)
    found = save(second, "resumed")
    for state in (expected, found):
        state["weights"] = {name: value - before[name] for name, value in state["weights"].items()}
    for kind in expected:
        assert relative_error(found[kind], expected[kind]) <= tolerance, kind
