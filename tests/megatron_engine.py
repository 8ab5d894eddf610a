"""Apart from tests.engines, since importing Megatron takes seconds."""

import torch.distributed as dist
from megatron.core import parallel_state

from rlvlm.models.forward.lora import factors
from rlvlm.workers.training.megatron.engine import MegatronEngine

_create_group, _groups = parallel_state.create_group, {}


def _reused_group(ranks=None, *args, group_desc=None, **kwargs):
    """Each engine makes some thirty groups, which takes longer than its test."""
    key = (dist.group.WORLD, tuple(ranks), group_desc if len(ranks) > 1 else None)
    if key not in _groups:
        _groups[key] = _create_group(ranks, *args, group_desc=group_desc, **kwargs)
    return _groups[key]


parallel_state.create_group = _reused_group
dist.destroy_process_group = lambda group=None: None


class RecordingMegatron(MegatronEngine):
    """Keeps each update's whole gradients, as they were before clipping."""

    def _clip_gradients(self):
        # The distributed optimizer leaves each rank only its own part of the reduced gradients.
        for buffer in self.model.buffers + self.model.expert_parallel_buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                parts = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(parts, parts[group.rank()].clone(), group)
        gathered = self.sharded.gather(lambda p: getattr(p, "main_grad", p.detach().float() * 0))
        self._gradients = {weight.names[0]: weight.tensor.clone() for weight in gathered}
        if self.lora:
            self._gradients = self._adapters_gradients()
        return super()._clip_gradients()

    def _adapters_gradients(self):
        """From all stages, under the names that they have on FSDP."""
        own = {
            f"{name}.lora_{part}.default.weight": matrix.main_grad.clone()
            for name, layer in self.lora.layers.items()
            for part, matrix in zip("AB", factors(layer), strict=True)
            if hasattr(matrix, "main_grad")
        }
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
        return {name: gradient for found in everyones for name, gradient in found.items()}

    def gradients(self):
        return self._gradients

    def state(self):
        return {weight.names[0]: weight.tensor.clone() for weight in self.weights()}

    def share_held(self):
        held = sum(parameter.numel() for parameter in self.stage.decoder.layers.parameters())
        return held / sum(p.numel() for p in self.spec.skeleton.get_decoder().layers.parameters())
