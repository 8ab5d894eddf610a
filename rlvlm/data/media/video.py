"""Samples a video, from a file or a list of frames, with the time of each frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.data.media.frames import check_volume, frame_count, sample, span
from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import named
from rlvlm.data.media.video_files import open_video
from rlvlm.data.rows import VideoReference
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow


@dataclass(frozen=True)
class Video:
    #: uint8 (T, H, W, 3). T is even.
    frames: np.ndarray
    #: The source's frame rate. A variable-rate source is described as a constant 100 fps.
    fps: float
    #: The source's length, in seconds.
    duration: float
    #: The frames at `fps` in the stretch that was sampled. Qwen2.5-VL gets its rate from this.
    total_num_frames: int
    #: Frame t is shown `frames_indices[t] / fps` seconds in.
    frames_indices: list[int]

    def metadata(self) -> dict[str, Any]:
        """The fields are named as transformers and vLLM want them."""
        return {name: value for name, value in vars(self).items() if name != "frames"}


def load_video(video: VideoReference, settings: DataSettings) -> Video:
    if isinstance(video.source, list | Image.Image):
        rate, duration, moments, images = _read_list(video, load_image, settings)
        frames = np.stack([np.asarray(images[number]) for number in moments])
    else:
        with open_video(video.source, settings) as file:
            ticks, rate, duration = file.timeline()
            moments, numbers = sample(ticks, rate, duration, video.options, settings)
            check_volume(len(numbers), file.width, file.height, settings)
            frames = file.frames(numbers)
    start, end = span(duration, video.options)
    return Video(frames, rate, duration, max(1, round((end - start) * rate)), moments)


def probe_video(video: VideoReference, settings: DataSettings) -> None:
    if isinstance(video.source, list | Image.Image):
        _read_list(video, probe_image, settings)
        return
    with open_video(video.source, settings) as file:
        start, end = span(file.duration or file.timeline()[2], video.options)
        count = frame_count(end - start, round((end - start) * file.rate), video.options, settings)
        check_volume(count, file.width, file.height, settings)


def _read_list(video: VideoReference, read: Callable, settings: DataSettings) -> tuple:
    """The rate, the duration, the chosen frames' numbers, and by number, each image or its size."""
    if not isinstance(frames := video.source, list):
        raise BadRow("is one picture. Give a file, or a list of frames")
    rate = video.options.get("sample_fps", video.options.get("fps", settings.video.fps))
    duration, options = len(frames) / rate, {"fps": rate} | video.options
    _, numbers = sample(np.arange(len(frames)), rate, duration, options, settings)
    found, sizes = {}, dict[tuple[int, int], str]()
    for n in dict.fromkeys(numbers):
        found[n] = named(f"frame {n + 1}", read, frames[n], settings)
        width, height = found[n].size if isinstance(found[n], Image.Image) else found[n]
        check_volume(len(numbers), width, height, settings)
        sizes.setdefault((width, height), f"frame {n + 1} is {width}x{height}")
        if len(sizes) > 1:
            raise BadRow(f"has frames of different sizes: {', and '.join(sizes.values())}")
    return rate, duration, numbers, found
