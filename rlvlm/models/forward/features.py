"""Runs a model's tower apart from its language model, so that no picture needs it twice.

Features are (placeholders, width). The width is the hidden size, and that again for each layer
that adds features of its own, as Qwen3-VL's first do.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlvlm.episode import Picture
from rlvlm.errors import TrainingError
from rlvlm.models.forward.pictures import Media, merge_media, split_media
from rlvlm.models.spec import ModelSpec

#: The one key of a segment's media, once features have taken its place.
FEATURES = "features"
_DEEP, _DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class Features(NamedTuple):
    """Those of one sequence."""

    #: (tokens,), ascending.
    places: Tensor
    values: Tensor


class PlacedPicture(NamedTuple):
    """A picture at one place in a sequence."""

    picture: Picture
    #: Where its placeholders are, and their ids.
    places: Tensor
    ids: Tensor
    #: The tower's inputs, or its features.
    media: Media

    @property
    def key(self) -> int:
        return self.picture.key


def placed_pictures(
    pictures: Sequence[Picture], media: Media | None, ids: Tensor, shift: int, spec: ModelSpec
) -> list[PlacedPicture]:
    """Some pictures of a segment, whose first token would be at `shift` in the sequence `ids`."""
    if not pictures:
        return []
    if not media:
        raise TrainingError("A sequence has media placeholders, but its pixels did not arrive.")
    parts, placed = [] if FEATURES in media else split_media(media, spec), []
    for picture in pictures:
        span = ids[shift + picture.start : shift + picture.end]
        places = torch.isin(span, torch.tensor(spec.media_ids)).nonzero()[:, 0]
        if parts:
            inputs = parts[picture.part]
        else:
            inputs = {FEATURES: media[FEATURES][picture.placeholders.start :][: len(places)]}
            if len(inputs[FEATURES]) != len(places):
                raise TrainingError("The rollout's features don't fit their placeholders.")
        placed.append(PlacedPicture(picture, places + shift + picture.start, span[places], inputs))
    return placed


def require_pictures(ids: Tensor, pictures: Sequence[PlacedPicture], spec: ModelSpec) -> None:
    """Given no pixels, a model would read the placeholders as text, and raise no error."""
    placeholders = int(torch.isin(ids, torch.tensor(spec.media_ids)).sum())
    if placeholders != sum(len(picture.places) for picture in pictures):
        raise TrainingError("A sequence has media placeholders, but its pixels did not arrive.")


def blanked(ids: Tensor, spec: ModelSpec) -> Tensor:
    """Without placeholders, for which the model would want pixels."""
    if spec.adapter.reads_placeholders:
        return ids
    text = spec.config.get_text_config()
    blank: Any = getattr(text, "pad_token_id", None)  # Gemma 4's layers see this id under an image.
    blank = blank if blank in range(text.vocab_size) else spec.filler_id
    return ids.masked_fill(torch.isin(ids, torch.tensor(spec.media_ids)), blank)


def with_pixel_dtype(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_values")}
    return inputs | {name: value.to(dtype) for name, value in pixels.items()}


class _ReachedTheDecoder(Exception):
    """Carries the features out of the model's forward pass."""


def run_tower(
    model: Any, dtype: torch.dtype, device: torch.device, pictures: Sequence[PlacedPicture]
) -> Sequence[Tensor]:
    """Each one's features. The family's own code runs on their placeholders, up to the decoder."""

    def stop(_: Any, args: Any, named: dict[str, Any]) -> None:
        parts = [named["inputs_embeds"][0], *(named.get(_DEEP) or ())]
        raise _ReachedTheDecoder(torch.cat(parts, 1))

    ids = torch.cat([picture.ids for picture in pictures])[None]
    inputs = merge_media([picture.media for picture in pictures])
    # With positions, the model doesn't try to find its own in these ids.
    inputs |= {"input_ids": ids, "position_ids": torch.arange(ids.shape[1])[None]}
    inputs = {name: value.to(device) for name, value in inputs.items()}
    with (
        model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True),
        # They are all overwritten, and their gradient would be zeros as large as the vocabulary.
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.detach()),
    ):
        try:
            model(**with_pixel_dtype(inputs, dtype), use_cache=False)
        except _ReachedTheDecoder as reached:
            return reached.args[0].split([len(picture.ids) for picture in pictures])
    raise TypeError("The model did not call its decoder.")


@contextmanager
def placing(decoder: Any, features: Features | None) -> Iterator[None]:
    """Inside, the language model gets them in place of those tokens' embeddings."""

    def place(_: Any, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, named | (_with_features(named, features) if features else {})

    with decoder.register_forward_pre_hook(place, with_kwargs=True):
        yield


def _with_features(named: dict[str, Any], features: Features) -> dict[str, Any]:
    embeddings, places = named["inputs_embeds"], features.places
    main, *deep = features.values.to(embeddings.dtype).split(embeddings.shape[-1], 1)
    changed = {"inputs_embeds": embeddings.index_copy(1, places, main[None])}
    if deep:
        marked = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill_(1, places, True)
        changed |= {_DEEP: deep, _DEEP_PLACES: marked}
    return changed
