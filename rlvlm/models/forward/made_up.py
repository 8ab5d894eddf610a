"""A model and a batch that are made up from a config alone, for dry runs and hardware checks."""

import copy
import inspect
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from transformers.initialization import no_init_weights

from rlvlm.batch import collate, over_tokens, set_tokens
from rlvlm.episode import Episode, Group, Segment
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.pictures import find_pictures, per_token
from rlvlm.models.spec import ModelSpec
from rlvlm.seeds import derive_seed


class ConfigSpec(ModelSpec):
    """Reads only `config.json`: no processor, tokenizer or adapter."""

    peft = None

    @property
    def banned_ids(self) -> list[int]:
        return self.media_ids

    def _stores_a_head(self) -> bool:
        return True

    def _load_processor(self) -> None:
        return None


class RandomWeights(WeightFiles):
    """Each weight depends only on its name, so every engine and dtype gets the same model."""

    def __init__(self, spec: ModelSpec, merged_in: torch.dtype | None = None) -> None:
        self.spec, tensors = spec, spec.skeleton.state_dict(keep_vars=True)
        # Whole numbers, such as those of Qwen4's hash, follow from the config.
        self.expected = {name: t for name, t in tensors.items() if t.is_floating_point()}
        self._first_names = {id(self.expected[name]): name for name in reversed(self.expected)}

    def complete(self) -> bool:
        return True

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        shape = self.expected[name].shape[expert is not None :]
        if len(shape) == 1 and name.endswith("weight"):  # A norm's scale.
            return torch.ones(shape)
        seed = derive_seed(self._first_names[id(self.expected[name])], expert or 0)
        # Large enough that attention is uneven, so that a fault in it shows.
        spread = (shape[1:].numel() if len(shape) > 3 else shape[-1]) ** -0.5 if shape else 1
        generator = torch.Generator().manual_seed(seed)
        return torch.empty(shape).normal_(0, spread, generator=generator).bfloat16()

    def read_rows(self, name: str, first: int, into: torch.Tensor) -> None:
        into.copy_(self.read(name)[first : first + len(into)])

    def load_model(self, dtype: torch.dtype, **options: Any) -> Any:
        self.spec.adapter.correct(model := self.stock_model(dtype))
        return model

    @torch.no_grad()
    def stock_model(self, dtype: torch.dtype) -> Any:
        """As transformers builds it, with none of our patches."""
        with no_init_weights():
            model = self.spec.model_class.from_config(copy.deepcopy(self.spec.config), dtype=dtype)
        model.tie_weights()
        for name, parameter in model.named_parameters():
            parameter.copy_(self.read(name))
        for name, buffer in model.named_buffers():  # Gemma 4 stores some with its weights.
            if name in self.expected:
                buffer.fill_(1)
        return model.eval()


def random_prompt(spec: ModelSpec, tokens: int, image_tokens: int, dtype: torch.dtype) -> Segment:
    """Images of up to `image_tokens` in all, and then text."""
    counts, media = spec.adapter.random_images(image_tokens) if image_tokens else ([], {})
    ids, start = _words(spec, max(tokens, sum(counts) + len(counts))), 0
    for count in counts:
        ids[start : start + count] = spec.config.image_token_id
        start += count + 1
    if media:
        media["pixel_values"] = media["pixel_values"].to(dtype)
        for name in filter(per_token, inspect.signature(spec.skeleton.forward).parameters):
            media[name] = (ids == spec.config.image_token_id).long()[None]
    positions = spec.adapter.prompt_positions(spec.skeleton, ids, media)
    # Pixels on a fake GPU's host have no values to hash.
    pictures = (
        find_pictures(ids, media, spec, len(counts), lambda _: uuid.uuid4().bytes) if media else ()
    )
    return Segment(ids.numpy(), positions=positions.numpy(), media=media, pictures=pictures)


def as_another(segment: Segment) -> Segment:
    """With the same tensors, but pictures that count as others, and so need the tower again."""
    keys = (-1 - (uuid.uuid4().int >> 65) for _ in segment.pictures)
    pictures = (
        picture._replace(key=key) for picture, key in zip(segment.pictures, keys, strict=True)
    )
    return replace(segment, pictures=tuple(pictures))


def random_batch(spec: ModelSpec, groups: Sequence[tuple[Segment, Sequence[int]]]) -> TensorDict:
    """Ready for an update. Each group is a prompt, and its completions' lengths."""
    made = []
    for row, (prompt, lengths) in enumerate(groups):
        episodes = [Episode([random_turn(spec, length)]) for length in lengths]
        made.append(Group(row, prompt, "", {}, episodes=episodes))
    return ready_to_update(made)


def random_turn(spec: ModelSpec, tokens: int) -> Segment:
    return Segment(_words(spec, tokens).numpy(), sampled=True)


def ready_to_update(groups: Sequence[Group]) -> TensorDict:
    """Collated, with made-up values in the fields that an update reads."""
    batch = collate(groups)
    lengths = batch["completion_lengths"]
    set_tokens(batch, "advantages", over_tokens(batch, torch.randn(lengths.shape)))
    set_tokens(batch, "loss_weights", np.full(total := int(lengths.sum()), 1 / total))
    set_tokens(batch, "ref_log_probs", np.zeros(total))
    return batch


def _words(spec: ModelSpec, count: int) -> torch.Tensor:
    ids = torch.randint(spec.config.get_text_config().vocab_size, (count,))
    return ids.masked_fill(torch.isin(ids, torch.tensor(spec.media_ids)), spec.filler_id)
