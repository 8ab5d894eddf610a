"""A request's context, in the form that vLLM's engine takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from rlvlm.episode import Segment
from rlvlm.models.spec import ModelSpec

#: By its hash, each item that vLLM still holds. Every turn of an episode brings a copy of it.
_held: WeakValueDictionary[str, Any] = WeakValueDictionary()


def input_arguments(spec: ModelSpec) -> dict[str, Any]:
    """What `LLM` must be given to take these inputs."""
    if not spec.adapter.feeds_vllm_tensors:
        return {}
    # The pixels are normalised already, and the ids have a placeholder for every token.
    return {"mm_device_do_normalize": False, "video_pruning_rate": None}


def engine_input(llm: Any, spec: ModelSpec, context: Sequence[Segment]) -> dict[str, Any]:
    """For `llm_engine.add_request`. `LLM.generate` would take it wrongly, and raise no error."""
    if not (spec.adapter.feeds_vllm_tensors and any(segment.raw_media for segment in context)):
        return llm.renderer.render_cmpl([_unexpanded(context)])[0]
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


def _unexpanded(context: Sequence[Segment]) -> dict[str, Any]:
    """Placeholders go unexpanded, because vLLM would expand them again."""
    ids: list[int] = []
    media: dict[str, list[Any]] = {"image": [], "video": []}
    for segment in context:
        raw = segment.raw_media or {"ids": segment.ids.tolist(), "image": [], "video": []}
        ids += raw["ids"]
        media["image"] += raw["image"]
        media["video"] += [(clip, own | {"do_sample_frames": False}) for clip, own in raw["video"]]
    present = {kind: items for kind, items in media.items() if items}
    return {"prompt_token_ids": ids} | ({"multi_modal_data": present} if present else {})
