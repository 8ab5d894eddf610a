"""Builds real engines and batches on tiny models."""

import torch

from rlvlm.algorithm.updates import with_advantages, with_loss_weights
from rlvlm.batch import collate, set_tokens
from rlvlm.data.settings import DataSettings
from rlvlm.data.sources import open_rows
from rlvlm.models.prompts import PromptEncoder
from rlvlm.trainer.composition import compose
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine, whole

MAX_TOKENS = 128


class RecordingFsdp(FsdpEngine):
    """Keeps each update's whole gradients, as they were before clipping."""

    def _clip_gradients(self):
        self._gradients = {
            name: whole(parameter.grad).clone()
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        return super()._clip_gradients()

    def gradients(self):
        return self._gradients

    def state(self):
        return {weight.names[0]: weight.tensor.clone() for weight in self.weights()}

    def share_held(self):
        parts = [getattr(p, "_local_tensor", p).numel() for p in self._parameters()]
        return sum(parts) / sum(p.numel() for p in self._parameters())


def settings_for(path, *overrides):
    return compose([f"model.path={path}", f"rollout.max_tokens={MAX_TOKENS}", *overrides])


def training_setup(path, *overrides, dtype=torch.float32, trains=True):
    s = settings_for(path, *overrides)
    temperature = s.rollout.temperature
    return TrainingSetup(s.model, s.actor, s.algorithm, dtype, temperature, 512, trains=trains)


def rollout_setup(path, *overrides, media=None, dtype=torch.float32):
    s = settings_for(path, *overrides)
    return RolloutSetup(s.model, s.rollout, dtype, 512, media or {})


def prompt_batch(spec, rows, seed=0):
    encoder = PromptEncoder(spec, DataSettings(max_prompt_tokens=8192))
    opened = open_rows(rows, DataSettings(), "data.train")
    encoded = [encoder.encode(opened[index]) for index in range(len(rows))]
    return collate(
        [
            {
                "row": torch.tensor(index),
                "seed": torch.tensor(1000 * seed + 100 * index),
                "prompt_ids": row.prompt.ids,
                "position_ids": row.prompt.positions,
                "multi_modal_inputs": row.multi_modal_inputs,
                "raw_inputs": row.raw_inputs,
            }
            for index, row in enumerate(encoded)
        ]
    )


def made_up_rollout(spec, rows, lengths=(5, 1, 9), seed=0):
    """A scored batch of random completions. Each row takes `lengths` in another rotation."""
    generator = torch.Generator().manual_seed(seed)
    batch = prompt_batch(spec, rows)
    batch["completion_lengths"] = torch.stack(
        [torch.tensor(lengths).roll(index) for index in range(len(rows))]
    )
    tokens = sum(lengths) * len(rows)
    set_tokens(batch, "completion_ids", torch.randint(256, (tokens,), generator=generator))
    set_tokens(batch, "loss_mask", torch.ones(tokens, dtype=torch.bool))
    for name in ("rollout_log_probs", "ref_log_probs"):
        set_tokens(batch, name, -6 + torch.rand(tokens, generator=generator))
    batch["truncated"] = batch["completion_lengths"] == max(lengths)
    batch["rewards"] = torch.rand(len(rows), len(lengths), generator=generator).double()
    return batch


def ready_to_update(batch, algorithm):
    batch = with_advantages(batch, algorithm, MAX_TOKENS)
    return with_loss_weights(batch, algorithm.aggregation, MAX_TOKENS)


def sync(actor, rollout, bucket_bytes=2**16):
    rollout.begin_sync()
    actor.begin_export(bucket_bytes)
    while (bucket := actor.next_bucket())[1]:
        rollout.load_bucket(bucket[0])
    rollout.finish_sync()
