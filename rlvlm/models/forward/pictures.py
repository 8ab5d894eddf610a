"""Cuts a prompt's or an observation's media into the parts that a tower can run apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlvlm.episode import Picture
from rlvlm.models.spec import ModelSpec

Media = Mapping[str, Tensor]
PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


def content_digest(tensors: Media) -> bytes:
    from xxhash import xxh3_128  # Here, since the training engines run without it.

    digest = xxh3_128()
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.shape}".encode())
        digest.update(value.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def find_pictures(
    ids: Tensor,
    media: Media,
    spec: ModelSpec,
    items: int,
    digest_of: Callable[[Media], bytes] = content_digest,
) -> tuple[Picture, ...]:
    """`items` counts the images and videos. An untested family's are all one picture."""
    is_placeholder = torch.isin(ids, torch.tensor(spec.media_ids))
    numbers = is_placeholder.cumsum(0) - 1
    found = []
    for part, (places, inputs) in enumerate(_placed_parts(ids, media, spec)):
        # A model that has no placeholders may read its media anywhere in the segment.
        start, end = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, len(ids))
        placeholders = range(int(numbers[start]), int(numbers[start]) + len(places))
        pixels = {name: value for name, value in inputs.items() if not per_token(name)}
        found.append((start, end, placeholders, part, digest_of(pixels | {"ids": ids[start:end]})))
    pictures, tiles = [], b""
    for start, end, placeholders, part, digest in sorted(found):
        images = int(spec.adapter.ends_an_image(ids, start, end)) if spec.adapter.tested else items
        # The last tile's key covers them all, so distinct images have distinct keys to count.
        digest, tiles = (tiles + digest, b"") if images else (digest, tiles + digest)
        key = -1 - (int.from_bytes(blake2b(digest, digest_size=8).digest()) >> 1)
        pictures.append(Picture(key, start, end, placeholders, part, images))
    return tuple(pictures)


def split_media(media: Media, spec: ModelSpec) -> list[Media]:
    """The model's inputs for each picture, as views."""
    if not spec.adapter.tested:
        return [media]
    return [part for kind in PIXELS if PIXELS[kind] in media for part in _parts(kind, media)[0]]


def merge_media(items: Sequence[Media]) -> dict[str, Tensor]:
    """Joins each key along the first axis, padding the others with zeros as processors do."""
    merged = {}
    for name in sorted({name for item in items for name in item if not per_token(name)}):
        values = [item[name] for item in items if name in item]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        merged[name] = torch.cat([_padded(value, shape) for value in values])
    return merged


def per_token(name: str) -> bool:
    return name.endswith("token_type_ids")


def _padded(value: Tensor, shape: list[int]) -> Tensor:
    missing = [size - has for size, has in zip(shape, value.shape[1:], strict=True)]
    return pad(value, [n for size in missing[::-1] for n in (0, size)]) if any(missing) else value


def _placed_parts(ids: Tensor, media: Media, spec: ModelSpec) -> Iterator[tuple[Tensor, Media]]:
    """What `split_media` gives, each with the places of its placeholders."""
    if not spec.adapter.tested:
        yield torch.isin(ids, torch.tensor(spec.media_ids)).nonzero()[:, 0], media
        return
    for kind in (kind for kind, name in PIXELS.items() if name in media):
        places = spec.adapter.places(ids, kind)
        parts, areas = _parts(kind, media)
        # `split` refuses counts that were rounded, since they then fall short.
        counts = areas * len(places) // areas.sum()
        yield from zip(places.split(counts.tolist()), parts, strict=True)


def _parts(kind: str, media: Media) -> tuple[list[Media], Tensor]:
    """Each part's inputs, and its area, to which its count of placeholders is proportional."""
    pixels, one = media[name := PIXELS[kind]], torch.ones(1, dtype=torch.long)
    if (grid := f"{kind}_grid_thw") in media:
        steps = media[grid].repeat_interleave(media[grid][:, 0], 0)
        steps[:, 0] = 1
        pairs = zip(pixels.split(steps.prod(1).tolist()), steps.split(1), strict=True)
        return [{name: of_step, grid: step} for of_step, step in pairs], steps.prod(1)
    axis = int(pixels.ndim == 5)  # A row of tiles.
    areas, beside = one.expand(pixels.shape[axis]), ["pixel_attention_mask"]
    if (places := f"{kind}_position_ids") in media:
        areas, beside = (media[places] >= 0).all(-1).sum(-1), [places]
    elif "image_sizes" in media:
        # Without its padding, an image is the same whichever others it came with.
        sizes = media["image_sizes"]
        cropped = (
            row[..., :h, :w] for row, (h, w) in zip(pixels.split(1), sizes.tolist(), strict=True)
        )
        pairs = zip(cropped, sizes.split(1), strict=True)
        return [{name: image, "image_sizes": size} for image, size in pairs], sizes.prod(-1)
    frames = {"num_frames_per_video": one} if kind == "video" else {}
    names = [key for key in (name, *beside) if key in media]
    rows = zip(*(media[key].split(1, axis) for key in names), strict=True)
    return [dict(zip(names, row, strict=True)) | frames for row in rows], areas
