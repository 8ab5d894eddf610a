"""Frames are resized one by one as they are decoded, and stored once."""

import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.media.loading import load_media
from rlvlm.data.media.video_files import VideoFile
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings
from rlvlm.workers.data.engine import MEDIA, RAW_MEDIA, DataEngine, attach_media
from tests.engines import settings_for
from tests.rlvlm.data.test_video import clip
from tests.rows import image_row, picture, video_row


def noise(count, width, height):
    frames = np.random.default_rng(count).integers(0, 256, (count, height, width, 3), np.uint8)
    return [*map(Image.fromarray, frames)]


def opened(row):
    return open_rows([row], DataSettings(), "data.train")[0]


def encoder(path, **processor):
    return PromptEncoder(ModelSpec(ModelSettings(path, processor=processor)), DataSettings())


def assert_as_if_processed_whole(segment, spec, row):
    """The oracle is one plain call of the processor, on all the frames at their own size."""
    media = load_media(opened(row), DataSettings())
    expected = spec.processor(
        text=[segment.text],
        images=[media.images] if media.images else None,
        videos=[[video.frames for video in media.videos]],
        video_metadata=[[video.metadata() for video in media.videos]],
        do_sample_frames=False,
        return_tensors="pt",
    )
    assert segment.ids.tolist() == expected.pop("input_ids")[0].tolist()
    tensors = {n: v for n, v in expected.items() if torch.is_tensor(v) and n != "attention_mask"}
    torch.testing.assert_close(segment.media, spec.adapter.model_inputs(tensors), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_vl", {"resample": 2}),
        ("qwen2_5_vl", {"min_pixels": 4000, "max_pixels": 4096}),  # A second resize would differ.
        ("qwen3_vl", {"size": {"shortest_edge": 256, "longest_edge": 40_000}}),
        ("qwen3_5", {"max_pixels": 1024}),
        ("glm4v", {"size": {"shortest_edge": 256, "longest_edge": 30_000}}),
        ("internvl", {}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("smolvlm", {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 32}}),
    ],
)
def test_the_tensors_are_exactly_the_processors(tiny, family, options):
    own = encoder(tiny(family), **options)
    rows = [{"videos": [noise(*shape)]} for shape in [(3, 161, 90), (12, 161, 90), (2, 18, 40)]]
    if family != "smolvlm":
        rows.append(image_row(size=(200, 100)) | {"videos": [noise(4, 50, 70), noise(4, 99, 33)]})
    for row in (video_row() | row for row in rows):
        assert_as_if_processed_whole(own.encode(opened(row)).prompt, own.spec, row)


def test_a_rows_own_size_comes_before_the_processors(tiny):
    own, frames = encoder(tiny("qwen3_vl")), noise(4, 161, 90)
    asked = {"video": frames, "resized_width": 100, "resized_height": 70}
    prompt = own.encode(opened(video_row() | {"videos": [asked]})).prompt
    resized = [frame.resize((100, 70), Image.Resampling.BICUBIC) for frame in frames]
    assert_as_if_processed_whole(prompt, own.spec, video_row() | {"videos": [resized]})


def test_one_decoding_serves_the_teacher_too_and_keeps_no_whole_frame(tiny, tmp_path, monkeypatch):
    student = encoder(tiny("qwen3_vl"), max_pixels=256)
    student.teacher = encoder(tiny("qwen2_5_vl"), min_pixels=4096)
    frames, held, shown = [], [], VideoFile._shown

    def watched(file, frame):
        held.append(sum(earlier() is not None for earlier in frames))
        frames.append(weakref.ref(pixels := shown(file, frame)))
        return pixels

    monkeypatch.setattr(VideoFile, "_shown", watched)
    row = video_row() | {"videos": [clip(tmp_path / "a.mp4", 16, 4)]}
    prompt = student.encode(opened(row)).prompt
    assert len(held) == 8 and max(held) <= 1
    assert_as_if_processed_whole(prompt, student.spec, row)
    assert_as_if_processed_whole(prompt.for_teacher, student.teacher.spec, row)


def test_a_video_that_the_processor_cannot_resize_is_named(tiny):
    own, row = encoder(tiny("qwen3_vl")), video_row() | {"videos": [[picture(0, (4200, 20))]]}
    own.settings.limits.aspect_ratio = 300
    with pytest.raises(BadRow, match="video 1 is refused by the model's processor: .* 200"):
        own.encode(opened(row))


@pytest.mark.parametrize(
    ("family", "row", "for_vllm"),
    [("qwen3_vl", video_row(), "tensors"), ("llava_next", image_row(), "raw")],
)
def test_vllm_gets_the_stored_tensors_of_a_tested_family(tiny, family, row, for_vllm):
    engine = DataEngine(settings_for(tiny(family)), torch.float32, [MEDIA, RAW_MEDIA])
    group, _, raw = engine.prepare(opened(row))
    attach_media(group.prompt, {MEDIA: "tensors", RAW_MEDIA: "raw"})
    assert (group.prompt.media, group.prompt.raw_media) == ("tensors", for_vllm)
    assert (raw is None) == (for_vllm == "tensors")
