"""A request's context, in the form that vLLM's engine takes."""

from collections.abc import Sequence
from typing import Any

from rlvlm.episode import Segment
from rlvlm.models.spec import ModelSpec


def engine_input(llm: Any, spec: ModelSpec, context: Sequence[Segment]) -> dict[str, Any]:
    return llm.renderer.render_cmpl([_unexpanded(context)])[0]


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
