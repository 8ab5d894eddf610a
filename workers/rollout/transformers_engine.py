"""Samples with transformers, for machines and models that vLLM doesn't serve."""

from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch.nn.functional import pad

from rlvlm.compat.torch import as_array
from rlvlm.episode import Episode, Segment
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.features import (
    Features,
    PlacedPicture,
    blanked,
    placed_pictures,
    placing,
    require_pictures,
    run_tower,
    with_pixel_dtype,
)
from rlvlm.models.forward.head import Distribution
from rlvlm.models.forward.layouts import model_positions, token_types
from rlvlm.models.forward.pictures import merge_media
from rlvlm.models.forward.routing import find_routers, recording
from rlvlm.models.forward.support import lowest_kept
from rlvlm.models.structure import ngram_tables, table_parts
from rlvlm.settings import NO_TRUNCATION, Sampling
from rlvlm.weights import Weight
from rlvlm.workers.rollout.batched_cache import attending_by_request, batched, fork, unfork
from rlvlm.workers.rollout.engine import FeatureKey, Finished, Request, RolloutEngine, RolloutSetup
from rlvlm.workers.rollout.prefixes import Computed, Prefixes
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.offload import Offload
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket, Receiver
from rlvlm.workers.sync.kept import EVERYTHING, KeptWeights, SyncPlan

#: The most sequences in a batch, unless one request has more.
BATCH_SEQUENCES = 64
#: No request joins once the batch's caches, with room for their longest completions, take this.
BATCH_BYTES = 2**31


@dataclass
class Completion:
    #: (tokens, MoE layers, k) from each forward pass, if the engine keeps routes.
    experts: list[torch.Tensor]
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@dataclass
class Decoding:
    """A request that has been prefilled."""

    request: Request
    generator: torch.Generator
    #: (tokens, axes), of a completion's tokens.
    positions: torch.Tensor
    #: Its logits and its cache have a row for each of `live`.
    computed: Computed
    completions: list[Completion]
    live: list[Completion]


class TransformersEngine(RolloutEngine):
    """Requests wait in `running` until there is room for them in the batch."""

    def __init__(self, setup: RolloutSetup) -> None:
        super().__init__(setup)
        self.device, self.dtype = local_device(), setup.dtype
        files = WeightFiles(self.spec, merged_in=None)  # The first sync replaces these weights.
        options = dict(setup.rollout.engine_kwargs)
        # The bounds have vLLM's names.
        self._max_sequences = options.pop("max_num_seqs", BATCH_SEQUENCES)
        self._max_bytes = options.pop("kv_cache_memory_bytes", BATCH_BYTES)
        self.model = files.load_model(setup.dtype, **options)
        self.model.to(self.device)
        self.state = self.model.state_dict()
        for name in ngram_tables(self.model):
            for part, rows in table_parts(name, len(self.state[name]), self.spec.config).items():
                self.state[part] = self.state[name][rows.start : rows.stop]
        self.banned = torch.tensor(self.spec.banned_ids, dtype=torch.long)
        self._receiver = Receiver(self.device)
        self._offload = Offload(self.device, {"weights": self.model.parameters})
        # Only a tested family is known to go on exactly from a cache, with new media, and to
        # decode exactly in a batch of several requests.
        self._can_resume = self._can_batch = self.spec.adapter.tested
        self._batch: dict[int, Decoding] = {}
        #: The caches of the batch as one, until a sequence joins or leaves.
        self._cache: Any = None
        self._prefixes = Prefixes()
        #: What the tower has made of each picture, by its key, in host memory.
        self._tower_outputs = LRUCache[int, torch.Tensor](
            setup.feature_cache_bytes, getsizeof=lambda values: values.nbytes
        )
        self._tower_is_frozen = setup.model.freeze_vision
        #: The features of each running request that wants some.
        self._caught: dict[int, dict[FeatureKey, np.ndarray]] = {}
        self._routers = list(find_routers(self.model).values()) if setup.keeps_routes else []

    def hold(self, parts: Collection[str]) -> None:
        if "cache" not in parts:
            self._prefixes.clear()
        self._offload.hold(parts)

    def begin_sync(self, version: int, plan: SyncPlan = EVERYTHING) -> None:
        super().begin_sync(version, plan)
        if plan.is_first:
            self._kept = KeptWeights(plan.adapted, self.device)
        self._prefixes.clear()
        if not self._tower_is_frozen:
            self._tower_outputs.clear()

    def connect(self, member: Member) -> None:
        self._receiver.connect(member)

    def _load(self, buckets: Sequence[Bucket]) -> None:
        self._copy_in(self._kept.take(self._receiver.open(buckets[0])))

    def finish_sync(self) -> None:
        super().finish_sync()
        self._copy_in(self._kept.restored())

    def _copy_in(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            for name in weight.names:
                self.state[name].copy_(weight.tensor)

    def submit(self, request: Request) -> None:
        self.running[request.id] = request

    @torch.no_grad()
    def step(self) -> Finished:
        """Each request of the batch gets a token. One that joins gets its first, by its prefill."""
        if self._batch:
            self._decode([*self._batch.values()])
        waiting = [request for key, request in self.running.items() if key not in self._batch]
        # The oldest group is first, while its caches are kept, and no request overtakes another.
        for request in sorted(waiting, key=lambda r: (not r.urgent, r.episode or ())):
            if self._batch and not self._has_room(request):
                break
            self._batch[request.id], self._cache = self._start(request), None
        ended = [key for key, work in self._batch.items() if not self._sample(work)]
        finished = {key: self._finish(self._batch[key]) for key in ended}
        self.abort(finished)
        return finished

    def abort(self, ids: Collection[int]) -> None:
        for key in ids:
            self.running.pop(key, None)
            self._caught.pop(key, None)
            if self._batch.pop(key, None):
                self._cache = None

    def _has_room(self, request: Request) -> bool:
        batch = self._batch.values()
        return (
            self._can_batch
            and sum(len(work.live) for work in batch) + request.sampling.n <= self._max_sequences
            and sum(work.computed.nbytes for work in batch) < self._max_bytes
        )

    def _start(self, request: Request) -> Decoding:
        """Prefills once for all of the request's samples."""
        sampling, positions = request.sampling, _positions(request.context)
        assert sampling.max_tokens
        computed, experts = self._prefill(request, positions)
        if self._can_batch:
            fork(computed.cache, sampling.max_tokens - 1)
        computed.logits = computed.logits.repeat(sampling.n, 1)
        if sampling.n > 1:
            computed.cache.reorder_cache(torch.tensor([0] * sampling.n, device=self.device))
        generator = torch.Generator(self.device).manual_seed(request.seed)
        positions = self.spec.adapter.completion_positions(positions, sampling.max_tokens)
        completions = [Completion([*experts]) for _ in range(sampling.n)]
        return Decoding(request, generator, positions, computed, completions, completions)

    def _decode(self, batch: list[Decoding]) -> None:
        """Feeds each live sequence its last token, in one forward pass."""
        rows = [(work, completion) for work in batch for completion in work.live]
        inputs = {"input_ids": torch.tensor([completion.ids[-1:] for _, completion in rows])}
        positions = torch.stack(
            [work.positions[len(completion.ids) - 1] for work, completion in rows]
        )[:, None]
        if self._can_batch:
            self._cache = self._cache or batched([work.computed.cache for work in batch])
            with attending_by_request(self.model):
                output = self._forward(inputs, positions, self._cache)
        else:
            output = self._forward(inputs, positions, batch[0].computed.cache)
            batch[0].computed.cache = output.cache
        sizes = [len(work.live) for work in batch]
        for work, logits in zip(batch, output.logits.split(sizes), strict=True):
            work.computed.logits = logits
        if output.experts is not None:
            for (_, completion), experts in zip(rows, output.experts, strict=True):
                completion.experts.append(experts)

    def _sample(self, work: Decoding) -> bool:
        """Gives each live sequence a token, drops those that end, and says whether any go on."""
        sampling, live = work.request.sampling, work.live
        tokens, log_probs = self._draw(work.computed.logits, sampling, work.generator)
        for completion, token, log_prob in zip(live, tokens, log_probs, strict=True):
            completion.ids.append(token)
            completion.log_probs.append(log_prob)
        going = [
            row
            for row, completion in enumerate(live)
            if not self._has_ended(completion.ids, sampling)
        ]
        if not going or len(live[0].ids) == sampling.max_tokens:
            return False
        if len(going) < len(live):
            work.computed.cache.reorder_cache(torch.tensor(going, device=self.device))
            work.live, self._cache = [live[row] for row in going], None
        return True

    def _finish(self, work: Decoding) -> list[Episode]:
        request, computed, episodes = work.request, work.computed, []
        if request.episode and self._can_resume:
            unfork(computed.cache)
            computed.logits = computed.logits.clone()  # A view would keep the whole batch's.
            sampled = np.array(work.completions[0].ids[:-1], np.int64)
            computed.ids = np.concatenate([*(s.keyed_ids() for s in request.context), sampled])
            self._prefixes.keep(request.episode, computed)
        for completion in work.completions:
            truncated = not self._has_ended(completion.ids, request.sampling)
            episodes.append(
                self._episode(completion.ids, truncated, rollout_log_probs=completion.log_probs)
            )
            episodes[-1].segments[0].version = computed.version
        self._features |= self._caught.get(request.id, {})
        if self._wants_routes(request):
            fed = (torch.cat(completion.experts).numpy() for completion in work.completions)
            self._add_routes(request, episodes, fed)
        return episodes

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
        context = request.context
        ids = torch.from_numpy(np.concatenate([segment.ids for segment in context])).long()
        starts = accumulate((len(segment.ids) for segment in context), initial=0)
        pictures = [
            placed
            for segment, start in zip(context, starts, strict=False)
            for placed in placed_pictures(segment.pictures, segment.media, ids, start, self.spec)
        ]
        require_pictures(ids, pictures, self.spec)
        features: dict[int, torch.Tensor] = {}

        def extended(output: Computed | None, end: int) -> Computed:
            cache = output.cache if output else None
            start = 0 if cache is None else cache.get_seq_length()
            new = [
                placed._replace(places=placed.places - start)
                for placed in pictures
                if not len(placed.places) or start <= placed.places[0] < end
            ]
            media = [segment.media or {} for segment in context]
            types = token_types(ids[None, start:end], [new], media, self.spec)
            # Gemma's mask looks a token's type up by its place in the whole sequence.
            inputs = {name: pad(value, (start, 0)) for name, value in types.items()}
            if self.spec.adapter.tested:
                inputs["input_ids"] = blanked(ids[None, start:end], self.spec)
                to_place = self._features_of(new, features)
            else:
                inputs |= with_pixel_dtype(merge_media([p.media for p in new]), self.dtype)
                inputs["input_ids"], to_place = ids[None, start:end], None
            with placing(self.model.get_decoder(), to_place):
                computed = self._forward(inputs, positions[None, start:end], cache)
            computed.version = (output or computed).version
            return computed

        if not (request.episode and self._can_resume):
            passes = [extended(None, len(ids))]
        elif last_turn := self._last_turn(request):
            passes = [extended(last_turn, len(ids))]
        else:
            key = request.episode.group, request.prompt.keyed_ids().tobytes()
            passes = [self._prefixes.take(key) or extended(None, len(request.prompt.ids))]
            self._prefixes.keep(key, deepcopy(passes[0]))
            passes += [extended(passes[0], len(ids))] if request.earlier else []
        self._keep_features(request, features)
        return passes[-1], [result.experts[0] for result in passes if result.experts is not None]

    def _last_turn(self, request: Request) -> Computed | None:
        """The cache of the episode's last turn, as far as this one can use it."""
        if not (computed := self._prefixes.take(request.episode)):
            return None
        ids = np.concatenate([segment.keyed_ids() for segment in request.context])
        # The last token must be fed for its logits, and others for their routes.
        end = min(request.routes_from, len(ids) - 1) if self._wants_routes(request) else -1
        return computed if computed.cut_back_to(ids[:end]) else None

    def _features_of(
        self, pictures: list[PlacedPicture], known: dict[int, torch.Tensor]
    ) -> Features | None:
        """Runs the tower on those that it has not seen lately. `known` gets them all."""
        if not pictures:
            return None
        kept = self._tower_outputs
        known |= {p.key: kept[p.key].to(self.device) for p in pictures if p.key in kept}
        if new := [*{p.key: p for p in pictures if p.key not in known}.values()]:
            outputs = run_tower(self.model, self.dtype, self.device, new)
            for placed, values in zip(new, outputs, strict=True):
                known[placed.key] = values
                if values.nbytes <= kept.maxsize:
                    kept[placed.key] = values.to("cpu", copy=True)
        places = torch.cat([placed.places for placed in pictures]).to(self.device)
        return Features(places, torch.cat([known[placed.key] for placed in pictures]))

    def _keep_features(self, request: Request, known: dict[int, torch.Tensor]) -> None:
        """Those that training wants. Another episode's request may be the one that made them."""
        for place in request.features_of:
            keys = [picture.key for picture in request.context[place].pictures]
            parts = [known.get(key, self._tower_outputs.get(key)) for key in keys]
            if keys and len(found := [p.cpu() for p in parts if p is not None]) == len(keys):
                self._caught.setdefault(request.id, {})[request.id, place] = as_array(
                    torch.cat(found)
                )

    def _forward(self, inputs: dict[str, Any], positions: torch.Tensor, cache: Any) -> Computed:
        inputs = inputs | {"position_ids": model_positions(positions)}
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        with recording(self._routers) as chosen:
            output = self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        experts = None
        if chosen:
            experts = torch.stack(chosen, 1).short().unflatten(0, positions.shape[:2]).cpu()
        return Computed(output.logits[:, -1], output.past_key_values, experts, self.version)

    def _draw(
        self, logits: torch.Tensor, sampling: Sampling, generator: torch.Generator
    ) -> tuple[list[int], list[float]]:
        logits = Distribution(self.banned, sampling.temperature or 1.0).adjust_(logits)
        if sampling.truncation != NO_TRUNCATION:
            logits.masked_fill_(logits < lowest_kept(logits, sampling.truncation), -torch.inf)
        log_probs = logits.log_softmax(-1)
        if sampling.temperature:
            tokens = torch.multinomial(log_probs.exp(), 1, generator=generator)
        else:
            tokens = log_probs.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), log_probs.gather(-1, tokens)[:, 0].tolist()


def _positions(context: Sequence[Segment]) -> torch.Tensor:
    """(tokens, axes). An image may take fewer positions than tokens, which moves what follows."""
    assert context[0].positions is not None
    parts, offset, axes = [], 0, context[0].positions.shape[1]
    for segment in context:
        positions = segment.positions
        if positions is None:
            positions = np.arange(len(segment.ids))[:, None].repeat(axes, 1)
        parts.append(positions + offset)
        offset += int(positions.max(initial=-1)) + 1
    return torch.from_numpy(np.concatenate(parts))
