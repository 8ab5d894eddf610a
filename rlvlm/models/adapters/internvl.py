"""InternVL, in transformers' own format."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch

from rlvlm.models.adapters.base import Adapter, Size, VllmMedia


class InternVL(Adapter):
    """An image is a grid of tiles and a thumbnail. A frame is one tile, with the image's token."""

    has_vllm_media = True

    def settle_processor(self) -> None:
        # As in vLLM. A frame of the video processor's default size would not fit its tokens.
        self.processor.video_processor.size = self.processor.image_processor.size

    @property
    def patches_per_token(self) -> int:
        return round(self.config.downsample_ratio**-2)

    def vllm_media(self, ids: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> VllmMedia:
        """Each frame goes as an image of one tile, which is how the model encodes it."""
        token = self.config.image_token_id
        runs, lengths = ids.unique_consecutive(return_counts=True)
        counts = lengths[runs == token]
        tensors = {
            "pixel_values": inputs["pixel_values"],
            "image_num_patches": counts // self.processor.image_seq_length,
            "image_token_id": torch.tensor(token),
        }
        return tensors, {"image": self.places(ids, "image").split(counts.tolist())}

    def ends_an_image(self, ids: torch.Tensor, start: int, end: int) -> bool:
        return end == len(ids) or int(ids[end]) != self.config.image_token_id

    def same_prompt(self, from_vllm: list[int], ours: list[int]) -> bool:
        """vLLM's processor fills a frame with the video's token, which the policy may sample."""
        video = self.processor.tokenizer.convert_tokens_to_ids(self.processor.video_token)
        frame = video, self.config.image_token_id
        return all(pair[0] == pair[1] or pair == frame for pair in zip_longest(from_vllm, ours))

    def image_sizes(self, sizes: list[Size], inputs: Mapping[str, Any]) -> list[Size] | None:
        # Here, since it needs torchvision, and the training engines run without that.
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        images = self.processor.image_processor
        tile, counts = (images.size.height, images.size.width), [1, 1]
        # The processor passes this on from the tokenizer, whatever the image processor's own is.
        if self.processor.tokenizer.init_kwargs.get("crop_to_patches", True):
            counts = [images.min_patches, images.max_patches]
        grids = [get_optimal_tiled_canvas(size[::-1], tile, *counts) for size in sizes]
        return [(columns * tile[1], rows * tile[0]) for columns, rows in grids]
