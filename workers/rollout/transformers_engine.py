"""Samples with transformers, for machines and models that vLLM doesn't serve."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from rlvlm.batch import shown_in
from rlvlm.episode import Episode
from rlvlm.models.files import WeightFiles
from rlvlm.models.head import Distribution
from rlvlm.models.layouts import episode_positions, model_inputs_of, model_positions, require_media
from rlvlm.models.policy import with_pixel_dtype
from rlvlm.models.support import lowest_kept
from rlvlm.settings import UNCUT, Sampling
from rlvlm.workers.rollout.engine import Finished, Request, RolloutEngine, RolloutSetup
from rlvlm.workers.rollout.prefixes import Prefixes
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.offload import Offload
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket, Receiver


class TransformersEngine(RolloutEngine):
    def __init__(self, setup: RolloutSetup) -> None:
        super().__init__(setup)
        self.device, self.dtype = local_device(), setup.dtype
        files = WeightFiles(self.spec, merged_in=None)  # The first sync replaces these weights.
        self.model = files.load_model(setup.dtype, **setup.rollout.engine_kwargs)
        self.model.to(self.device)
        self.state = self.model.state_dict()
        self.banned = torch.tensor(self.spec.banned_ids, dtype=torch.long)
        self._receiver = Receiver(self.device)
        self._offload = Offload(self.device, {"weights": self.model.parameters})
        adapter = self.spec.adapter
        # Only plain causal attention is known to go on exactly from a cache, with new media.
        self._resumes = adapter.tested and not adapter.sharing_obstacle(setup.longest)
        self._prefixes = Prefixes()

    def hold(self, parts: Collection[str]) -> None:
        if "cache" not in parts:
            self._prefixes.clear()
        self._offload.hold(parts)

    def begin_sync(self, version: int) -> None:
        super().begin_sync(version)
        self._prefixes.clear()

    def connect(self, member: Member) -> None:
        self._receiver.connect(member)

    def _load(self, buckets: Sequence[Bucket]) -> None:
        for weight in self._receiver.open(buckets[0]):
            for name in weight.names:
                self.state[name].copy_(weight.tensor)

    def submit(self, request: Request) -> None:
        self.running[request.id] = request.lineage or (), self._decode(request)

    def step(self) -> Finished:
        """Requests run one after another. The oldest group is first, while its caches are kept."""
        oldest = min(self.running, key=lambda key: self.running[key][0])
        if episodes := next(self.running[oldest][1]):
            del self.running[oldest]
        return {oldest: episodes} if episodes else {}

    def abort(self, ids: Collection[int]) -> None:
        self.running = {key: work for key, work in self.running.items() if key not in ids}

    @torch.no_grad()
    def _decode(self, request: Request) -> Iterator[list[Episode]]:
        """Prefills once, then decodes the group together. Yields [] until it has the episodes."""
        sampling, positions = request.sampling, torch.tensor(request.prompt.positions)
        assert sampling.max_tokens
        length, shown = sum(len(s.ids) for s in request.earlier), shown_in(request.earlier)
        positions = torch.cat([positions, episode_positions(positions, length, shown, self.spec)])
        output = self._prefill(request, positions)
        generator = torch.Generator(self.device).manual_seed(request.seed)

        # Each completion's ids and log-probs.
        group: list[tuple[list[int], list[float]]] = [([], []) for _ in range(sampling.n)]
        live, cache_rows = group, [0] * sampling.n
        for position in self.spec.adapter.completion_positions(positions, sampling.max_tokens):
            tokens, values = self._draw(output.logits[cache_rows, -1], sampling, generator)
            for (ids, log_probs), token, value in zip(live, tokens, values, strict=True):
                ids.append(token)
                log_probs.append(value)
            going = [i for i, (own, _) in enumerate(live) if not self._has_ended(own, sampling)]
            if not going or len(ids) == sampling.max_tokens:
                break
            yield []
            cache, kept = output.past_key_values, [cache_rows[index] for index in going]
            if kept != list(range(len(output.logits))):
                cache.reorder_cache(torch.tensor(kept, device=self.device))
            live, cache_rows = [live[index] for index in going], list(range(len(going)))
            inputs = {"input_ids": torch.tensor([ids[-1:] for ids, _ in live])}
            output = self._forward(inputs, position.expand(len(live), 1, -1), cache)
        if request.lineage and self._resumes:
            self._prefixes.keep(request.lineage, output)
        yield [
            self._episode(ids, not self._has_ended(ids, sampling), rollout_log_probs=log_probs)
            for ids, log_probs in group
        ]

    def _has_ended(self, ids: list[int], sampling: Sampling) -> bool:
        if not sampling.ignore_eos and ids[-1] in self.spec.end_ids:
            return True
        if not (stops := sampling.stop_strings):
            return False
        # A token has at least one byte. One more is read, since a decoder may trim the first.
        tail = self.spec.tokenizer.decode(ids[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)

    def _prefill(self, request: Request, positions: torch.Tensor) -> Any:
        """A turn of an episode starts from its last turn's cache, or from its prompt's."""
        ids = torch.from_numpy(np.concatenate([segment.ids for segment in request.context]))
        prompt = len(request.prompt.ids)

        def extended(output: Any, end: int) -> Any:
            cache = output.past_key_values if output else None
            start, media, first = 0 if cache is None else cache.get_seq_length(), [], 0
            for segment in request.context:
                if new := start <= first < end:
                    require_media(torch.tensor(segment.ids), segment.media or {}, self.spec)
                media.append(new and segment.media or {})
                first += len(segment.ids)
            inputs = model_inputs_of(ids[None, start:end], [media], self.spec)
            inputs = with_pixel_dtype(inputs, self.dtype)
            return self._forward(inputs, positions[None, start:end], cache)

        if not (request.lineage and self._resumes):
            return extended(None, len(ids))
        if not (output := self._prefixes.take(request.lineage)):
            output = self._prefixes.take(request.lineage[:2]) or extended(None, prompt)
            self._prefixes.keep(request.lineage[:2], deepcopy(output))
        return extended(output, len(ids)) if request.earlier else output

    def _forward(self, inputs: dict[str, Any], positions: torch.Tensor, cache: Any = None) -> Any:
        inputs = inputs | {"position_ids": model_positions(positions)}
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        return self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)

    def _draw(
        self, logits: torch.Tensor, sampling: Sampling, generator: torch.Generator
    ) -> tuple[list[int], list[float]]:
        logits = Distribution(self.banned, sampling.temperature or 1.0).adjust_(logits)
        if sampling.cut != UNCUT:
            logits.masked_fill_(logits < lowest_kept(logits, sampling.cut), -torch.inf)
        log_probs = logits.log_softmax(-1)
        if sampling.temperature:
            tokens = torch.multinomial(log_probs.exp(), 1, generator=generator)
        else:
            tokens = log_probs.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), log_probs.gather(-1, tokens)[:, 0].tolist()
