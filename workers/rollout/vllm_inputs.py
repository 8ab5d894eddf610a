"""A request's context, in the form that vLLM's engine takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from rlvlm.episode import Segment
from rlvlm.models.spec import ModelSpec

#: The media items that vLLM still holds, by hash, so that an episode's turns share one copy.
_held: WeakValueDictionary[str, Any] = WeakValueDictionary()


def input_arguments(spec: ModelSpec) -> dict[str, Any]:
    """What `LLM` must be given to take these inputs."""
    if not spec.adapter.feeds_vllm_tensors:
        return {}
    # The pixels are normalised already, and the ids have a placeholder for every token.
    return {"mm_device_do_normalize": False, "video_pruning_rate": None}


def engine_input(llm: Any, spec: ModelSpec, context: Sequence[Segment]) -> dict[str, Any]:
    """Only for `llm_engine.add_request`. `LLM.generate` would silently drop its media."""
    if not (spec.adapter.feeds_vllm_tensors and any(segment.raw_media for segment in context)):
        return _processed_by_vllm(llm, spec, context)
    from vllm.inputs import mm_input
    from vllm.multimodal.hasher import MultiModalHasher
    from vllm.multimodal.inputs import MultiModalKwargsItems

    algorithm = llm.model_config.get_multimodal_config().mm_hasher_algorithm
    ids: list[int] = []
    items, hashes, ranges = defaultdict(list), defaultdict(list), defaultdict(list)
    for segment in context:
        for kind, item, places in _items(llm, spec, segment):
            key = MultiModalHasher.hash_kwargs(algorithm, **item.get_data())
            items[kind].append(_held.setdefault(key, item))
            hashes[kind].append(key)
            lead = spec.adapter.vllm_video_lead if kind == "video" else 0
            ranges[kind].append(_range(places + len(ids), lead))
        ids += segment.ids.tolist()
    return dict(mm_input(ids, MultiModalKwargsItems(items), dict(hashes), dict(ranges)))


def _items(llm: Any, spec: ModelSpec, segment: Segment) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each image's and video's kind, its tensors as vLLM cuts them, and its places."""
    from vllm.multimodal.inputs import MultiModalKwargsItems

    if not segment.raw_media:
        return
    tensors, places = spec.adapter.vllm_media(torch.tensor(segment.ids), segment.raw_media)
    fields = llm.renderer.get_mm_processor()._get_mm_fields_config(tensors, {})
    items = MultiModalKwargsItems.from_hf_inputs(tensors, fields)
    for kind in places:
        yield from ((kind, *pair) for pair in zip(items[kind], places[kind], strict=True))


def _range(places: torch.Tensor, lead: int) -> Any:
    """A video's may hold text, such as each frame's time, which the mask leaves out."""
    from vllm.multimodal.inputs import PlaceholderRange

    start, end = int(places[0]) - lead, int(places[-1]) + 1
    mask = torch.isin(torch.arange(start, end), places)
    return PlaceholderRange(start, end - start, None if mask.all() else mask)


def _processed_by_vllm(llm: Any, spec: ModelSpec, context: Sequence[Segment]) -> dict[str, Any]:
    """Only segments with media go through vLLM's processor, which may rewrite any text.

    Gemma 3's joins line breaks, and takes a sampled `<start_of_image>` for an image. So the other
    segments go as equally long runs of an end token, and their own ids are put back afterwards.
    """
    blank = spec.end_ids[0] if spec.end_ids else spec.filler_id
    ids: list[int] = []
    media: dict[str, list[Any]] = {"image": [], "video": []}
    for segment in context:
        if raw := segment.raw_media:
            ids += raw["ids"]  # Unexpanded, because vLLM would expand the placeholders again.
            media["image"] += raw["image"]
            for frames, metadata in raw["video"]:
                media["video"].append((frames, metadata | {"do_sample_frames": False}))
        else:
            ids += [blank] * len(segment.ids)
    present = {kind: items for kind, items in media.items() if items}
    given = {"prompt_token_ids": ids} | ({"multi_modal_data": present} if present else {})
    (prompt,) = llm.renderer.render_cmpl([given])

    ids, start = list(prompt["prompt_token_ids"]), 0
    for segment in context:
        end = start + len(segment.ids)
        # Where the media took another length, the engine's comparison with the actor reports it.
        if not segment.raw_media and ids[start:end] == [blank] * len(segment.ids):
            ids[start:end] = segment.ids.tolist()
        start = end
    return dict(prompt, prompt_token_ids=ids)
