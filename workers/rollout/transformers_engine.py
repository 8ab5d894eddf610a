"""Samples with transformers, for machines and models that vLLM doesn't serve."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlvlm.batch import rows_of
from rlvlm.models.head import Distribution
from rlvlm.models.layouts import model_positions, require_media
from rlvlm.models.policy import with_pixel_dtype
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.engine import Completion, RolloutEngine, RolloutSetup
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.offload import Offload
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket, Receiver


class TransformersEngine(RolloutEngine):
    def __init__(self, setup: RolloutSetup) -> None:
        super().__init__(setup)
        self.device, self.dtype = local_device(), setup.dtype
        self.model = self.spec.load_model(setup.dtype, **setup.rollout.engine_kwargs)
        self.model.to(self.device)
        self.state = self.model.state_dict()
        self.banned = torch.tensor(self.spec.banned_ids, dtype=torch.long, device=self.device)
        self._receiver = Receiver(self.device)
        self._offload = Offload({"weights": self.model.parameters})

    def hold(self, parts: Collection[str]) -> None:
        self._offload.hold(parts)

    def connect(self, member: Member) -> None:
        self._receiver.connect(member)

    def _load(self, buckets: Sequence[Bucket]) -> None:
        for weight in self._receiver.open(buckets[0]):
            for name in weight.names:
                self.state[name].copy_(weight.tensor)

    def _sample(self, batch: TensorDict, sampling: Sampling) -> list[list[Completion]]:
        return [self._sample_group(row, sampling) for row in rows_of(batch)]

    @torch.no_grad()
    def _sample_group(self, row: dict[str, Any], sampling: Sampling) -> list[Completion]:
        """Prefills the prompt once, then decodes its completions together."""
        assert sampling.max_tokens
        require_media(row, self.spec)
        inputs = {"input_ids": row["prompt_ids"][None], **row["multi_modal_inputs"]}
        output = self._forward(with_pixel_dtype(inputs, self.dtype), row["position_ids"][None])
        positions = self.spec.adapter.completion_positions(row["position_ids"], sampling.max_tokens)
        generator = torch.Generator(self.device).manual_seed(int(row["seed"]))
        end_ids = () if sampling.ignore_eos else self.spec.end_ids

        group = [Completion([], [], truncated=True) for _ in range(sampling.n)]
        live, cache_rows = group, [0] * sampling.n
        for position in positions:
            tokens, log_probs = self._draw(output.logits[cache_rows, -1], sampling, generator)
            for completion, token, log_prob in zip(live, tokens, log_probs, strict=True):
                completion.ids.append(token)
                completion.log_probs.append(log_prob)
                completion.truncated = token not in end_ids
            going = [index for index, completion in enumerate(live) if completion.truncated]
            if not going or len(live[0].ids) == sampling.max_tokens:
                break
            cache, kept = output.past_key_values, [cache_rows[index] for index in going]
            if kept != list(range(len(output.logits))):
                cache.reorder_cache(torch.tensor(kept, device=self.device))
            live, cache_rows = [live[index] for index in going], list(range(len(going)))
            inputs = {"input_ids": torch.tensor([completion.ids[-1:] for completion in live])}
            output = self._forward(inputs, position.expand(len(live), 1, -1), cache)
        return group

    def _forward(self, inputs: dict[str, Any], positions: torch.Tensor, cache: Any = None) -> Any:
        inputs = inputs | {"position_ids": model_positions(positions)}
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        return self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)

    def _draw(
        self, logits: torch.Tensor, sampling: Sampling, generator: torch.Generator
    ) -> tuple[list[int], list[float]]:
        log_probs = Distribution(self.banned, sampling.temperature or 1.0).adjust_(logits)
        log_probs = log_probs.log_softmax(-1)
        if sampling.top_k:
            log_probs = TopKLogitsWarper(sampling.top_k)(None, log_probs).log_softmax(-1)
        if sampling.top_p < 1:
            log_probs = TopPLogitsWarper(sampling.top_p)(None, log_probs).log_softmax(-1)
        if sampling.temperature:
            tokens = torch.multinomial(log_probs.exp(), 1, generator=generator)
        else:
            tokens = log_probs.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), log_probs.gather(-1, tokens)[:, 0].tolist()
