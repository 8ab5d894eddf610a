"""Builds real engines and batches on tiny models."""

import copy
import time
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import torch.distributed as dist

from rlvlm.algorithm.updates import add_advantages, add_loss_weights
from rlvlm.batch import collate, column, from_rows, rows_of
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.episode import Episode, Segment
from rlvlm.settings import Sampling
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.inputs.composition import compose
from rlvlm.weights import whole
from rlvlm.workers.rollout.engine import Request, RolloutSetup
from rlvlm.workers.training.checkpoint_files import complete
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine

MAX_TOKENS = 128


class RecordingFsdp(FsdpEngine):
    """Keeps each update's whole gradients, as they were before clipping."""

    def _clip_gradients(self):
        self._gradients = self.gradients_so_far()
        return super()._clip_gradients()

    def gradients_so_far(self):
        return {
            name: whole(parameter.grad).to("cpu", copy=True)
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None
        }

    def gradients(self):
        return self._gradients

    def state(self):
        return {w.names[0]: w.tensor.to("cpu", copy=True) for w in self.weights()}

    def share_held(self):
        parts = [getattr(p, "_local_tensor", p).numel() for p in self._parameters()]
        return sum(parts) / sum(p.numel() for p in self._parameters())


@cache
def _composed(overrides):
    return compose(["model.path=any", f"rollout.max_tokens={MAX_TOKENS}", *overrides])


def settings_for(path, *overrides):
    settings = copy.deepcopy(_composed(overrides))
    settings.model.path = str(path)
    return settings


def training_setup(path, *overrides, dtype=torch.float32, trains=True):
    s = settings_for(path, *overrides)
    temperature = s.rollout.temperature
    return TrainingSetup(
        s.model,
        s.actor,
        s.algorithm,
        dtype,
        temperature,
        512,
        MAX_TOKENS,
        trains=trains,
        truncation=s.rollout.truncation,
    )


def rollout_setup(path, *overrides, media=None, dtype=torch.float32):
    s = settings_for(path, *overrides)
    return RolloutSetup(s.model, s.rollout, dtype, 512, media or {})


def prompt_groups(spec, rows):
    encoder = PromptEncoder(spec, DataSettings(max_prompt_tokens=8192))
    opened = open_rows(rows, DataSettings(), "data.train")
    return [replace(encoder.encode(opened[i]), seed=100 * i) for i in range(len(rows))]


def made_up_rollout(spec, rows, lengths=(5, 1, 9), seed=0):
    """A scored batch of random completions. Each row takes `lengths` in another rotation."""
    rng, groups = np.random.default_rng(seed), prompt_groups(spec, rows)
    for index, group in enumerate(groups):
        for length in np.roll(lengths, index):
            values = {
                name: rng.random(length) - 6 for name in ("rollout_log_probs", "ref_log_probs")
            }
            turn = Segment(rng.integers(256, size=length), sampled=True, values=values)
            group.episodes.append(Episode([turn], length == max(lengths), rng.random()))
    return collate(groups)


def prompt_lengths(batch):
    """Of groups whose episodes all start from one prompt."""
    return [tree.nodes[0].length for tree in column(batch, "tree")]


def take(batch, indices):
    rows = rows_of(batch)
    return from_rows([rows[index] for index in indices])


def to_the_end(engine, requests):
    finished = engine.advance(requests)
    while engine.running:
        finished |= engine.advance()
    return finished


def generate(engine, groups, sampling):
    requests = [Request(group.prompt, sampling, group.seed, group.row) for group in groups]
    finished = to_the_end(engine, requests)
    return collate(
        [replace(g, episodes=finished[r.id]) for g, r in zip(groups, requests, strict=True)]
    )


def ready_to_update(batch, algorithm):
    batch = add_advantages(batch, algorithm, MAX_TOKENS)
    return add_loss_weights(batch, algorithm.aggregation, MAX_TOKENS)


def sync(actor, rollout, bucket_bytes=2**16, is_first=True):
    """Gives the bytes that it sent."""
    plan, sent = replace(actor.sync_plan(), is_first=is_first), 0
    rollout.begin_sync(1, plan)
    actor.begin_export(bucket_bytes, plan=plan)
    while (bucket := actor.next_bucket())[1]:
        rollout.load_bucket(bucket[0])
        sent += bucket[0].size
    rollout.finish_sync()
    return sent


def save_checkpoint(engine, folder):
    """Without a driver. Every rank calls it."""
    engine.begin_checkpoint(folder)
    while not (file := engine.checkpoint_file()):
        time.sleep(0.01)
    dist.all_gather_object(files := [None] * dist.get_world_size(), file)
    if dist.get_rank() == 0:
        complete(folder, files)
    dist.barrier()


def assert_streams(engine, groups):
    """A request ends before a longer one, joins a busy engine, and can be aborted."""

    def request(group, tokens):
        return Request(group.prompt, Sampling(2, 1.0, max_tokens=tokens, ignore_eos=True), 7, 0)

    short, long, doomed, late = map(request, groups[:2] * 2, (2, 40, 40, 3))
    alone = to_the_end(engine, [request(groups[1], 3)])
    for first in (short, long, doomed):
        engine.submit(first)
    while not (finished := engine.step()):
        pass
    assert list(finished) == [short.id] and engine.running.keys() == {long.id, doomed.id}
    engine.abort({doomed.id, short.id})
    finished = to_the_end(engine, [late])
    assert finished.keys() == {long.id, late.id} and not engine.running
    assert [len(episode.ids) for episode in finished[long.id]] == [40, 40]
    assert [e.text for e in finished[late.id]] == [e.text for e in alone.popitem()[1]]
