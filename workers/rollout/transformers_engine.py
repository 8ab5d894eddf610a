"""Samples with transformers, for machines and models that vLLM doesn't serve."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from rlvlm.batch import shown_in
from rlvlm.episode import Episode
from rlvlm.models.files import WeightFiles
from rlvlm.models.head import Distribution
from rlvlm.models.layouts import (
    episode_positions,
    model_inputs_of,
    model_positions,
    per_token,
    require_media,
)
from rlvlm.models.policy import with_pixel_dtype
from rlvlm.models.routing import find_routers, recording
from rlvlm.models.support import lowest_kept
from rlvlm.settings import UNCUT, Sampling
from rlvlm.workers.rollout.engine import Finished, Request, RolloutEngine, RolloutSetup
from rlvlm.workers.rollout.prefixes import Computed, Prefixes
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
        # Only a tested family is known to go on exactly from a cache, with new media.
        self._resumes = self.spec.adapter.tested
        self._prefixes = Prefixes()
        self._routers = list(find_routers(self.model).values()) if setup.keeps_routes else []

    def hold(self, parts: Collection[str]) -> None:
        if "cache" not in parts:
            self._prefixes.clear()
        self._offload.hold(parts)

    def begin_sync(self, version: int, kept: Collection[str] = ()) -> None:
        super().begin_sync(version, kept)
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
        output, prefilled = self._prefill(request, positions)
        generator = torch.Generator(self.device).manual_seed(request.seed)

        # Each completion's ids, log-probs, and experts (tokens, MoE layers, k) from each pass.
        group: list[tuple[list[int], list[float], list[torch.Tensor]]]
        group = [([], [], [*prefilled]) for _ in range(sampling.n)]
        live, cache_rows = group, [0] * sampling.n
        for position in self.spec.adapter.completion_positions(positions, sampling.max_tokens):
            tokens, values = self._draw(output.logits[cache_rows], sampling, generator)
            for (ids, log_probs, _), token, value in zip(live, tokens, values, strict=True):
                ids.append(token)
                log_probs.append(value)
            going = [i for i, (own, *_) in enumerate(live) if not self._has_ended(own, sampling)]
            if not going or len(ids) == sampling.max_tokens:
                break
            yield []
            cache, kept = output.cache, [cache_rows[index] for index in going]
            if kept != list(range(len(output.logits))):
                cache.reorder_cache(torch.tensor(kept, device=self.device))
            live, cache_rows = [live[index] for index in going], list(range(len(going)))
            inputs = {"input_ids": torch.tensor([ids[-1:] for ids, *_ in live])}
            output = self._forward(inputs, position.expand(len(live), 1, -1), cache)
            if output.experts is not None:
                for (*_, fed), experts in zip(live, output.experts, strict=True):
                    fed.append(experts)
        if request.lineage and self._resumes:
            self._prefixes.keep(request.lineage, output)
        episodes = [
            self._episode(ids, not self._has_ended(ids, sampling), rollout_log_probs=log_probs)
            for ids, log_probs, _ in group
        ]
        if self._wants_routes(request):
            self._add_routes(request, episodes, (torch.cat(fed).numpy() for *_, fed in group))
        yield episodes

    def _has_ended(self, ids: list[int], sampling: Sampling) -> bool:
        if not sampling.ignore_eos and ids[-1] in self.spec.end_ids:
            return True
        if not (stops := sampling.stop_strings):
            return False
        # A token has at least one byte. One more is read, since a decoder may trim the first.
        tail = self.spec.tokenizer.decode(ids[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)

    def _prefill(
        self, request: Request, positions: torch.Tensor
    ) -> tuple[Computed, list[torch.Tensor]]:
        """A turn of an episode starts from its last turn's cache, or from its prompt's.

        It also gives the experts of the tokens from there on, if the engine keeps routes.
        """
        ids = torch.from_numpy(np.concatenate([segment.ids for segment in request.context]))
        prompt = len(request.prompt.ids)

        def extended(output: Computed | None, end: int) -> Computed:
            cache = output.cache if output else None
            start, media, first = 0 if cache is None else cache.get_seq_length(), [], 0
            for segment in request.context:
                if new := start <= first < end:
                    require_media(torch.tensor(segment.ids), segment.media or {}, self.spec)
                media.append(new and segment.media or {})
                first += len(segment.ids)
            inputs = model_inputs_of(ids[None, start:end], [media], self.spec)
            # Gemma's mask looks a token's type up by its place in the whole sequence.
            inputs |= {
                name: pad(own, (start, 0)) for name, own in inputs.items() if per_token(name)
            }
            inputs = with_pixel_dtype(inputs, self.dtype)
            return self._forward(inputs, positions[None, start:end], cache)

        if not (request.lineage and self._resumes):
            passes = [extended(None, len(ids))]
        elif last_turn := self._prefixes.take(request.lineage):
            passes = [extended(last_turn, len(ids))]
        else:
            passes = [self._prefixes.take(request.lineage[:2]) or extended(None, prompt)]
            self._prefixes.keep(request.lineage[:2], deepcopy(passes[0]))
            passes += [extended(passes[0], len(ids))] if request.earlier else []
        return passes[-1], [own.experts[0] for own in passes if own.experts is not None]

    def _forward(self, inputs: dict[str, Any], positions: torch.Tensor, cache: Any) -> Computed:
        inputs = inputs | {"position_ids": model_positions(positions)}
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        with recording(self._routers) as chosen:
            output = self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        experts = None
        if chosen:
            experts = torch.stack(chosen, 1).short().unflatten(0, positions.shape[:2]).cpu()
        return Computed(output.logits[:, -1], output.past_key_values, experts)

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
