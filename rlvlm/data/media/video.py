"""Samples a video, from a file or a list of frames, with the time of each frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.data.media.frames import check_volume, frame_count, sample, span
from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import named
from rlvlm.data.media.video_files import open_video
from rlvlm.data.rows import Reference, VideoReference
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
        frames, rate, numbers = _sample_list(video, settings)
        images = {}
        for number in dict.fromkeys(numbers):
            images[number] = named(f"frame {number + 1}", load_image, frames[number], settings)
            check_volume(len(numbers), *images[number].size, settings)
        _check_alike({number: image.size for number, image in images.items()})
        pixels = np.stack([np.asarray(images[number]) for number in numbers])
        return _timed(pixels, rate, len(frames) / rate, numbers, video)

    with open_video(video.source, settings) as file:
        ticks, rate, duration = file.timeline()
        moments, numbers = sample(ticks, rate, duration, video.options, settings)
        check_volume(len(numbers), file.width, file.height, settings)
        return _timed(file.frames(numbers), rate, duration, moments, video)


def _timed(
    frames: np.ndarray, rate: float, duration: float, moments: list[int], video: VideoReference
) -> Video:
    start, end = span(duration, video.options)
    return Video(frames, rate, duration, max(1, round((end - start) * rate)), moments)


def probe_video(video: VideoReference, settings: DataSettings) -> None:
    if isinstance(video.source, list | Image.Image):
        frames, _, numbers = _sample_list(video, settings)
        sizes = {n: named(f"frame {n + 1}", probe_image, frames[n], settings) for n in numbers}
        _check_alike(sizes)
        check_volume(len(numbers), *sizes[numbers[0]], settings)
        return

    with open_video(video.source, settings) as file:
        duration = file.duration or file.timeline()[2]
        start, end = span(duration, video.options)
        count = frame_count(end - start, round((end - start) * file.rate), video.options, settings)
        check_volume(count, file.width, file.height, settings)


def _sample_list(
    video: VideoReference, settings: DataSettings
) -> tuple[list[Reference], float, list[int]]:
    """The frames, their rate and those chosen. All are, unless `fps` or the limits say less."""
    frames, options = video.source, video.options
    if not isinstance(frames, list):
        raise BadRow("is one picture. Give a file, or a list of frames")
    if not frames:
        raise BadRow("has no frames")
    rate = options.get("sample_fps", options.get("fps", settings.video.fps))
    options = {"fps": rate} | options
    _, numbers = sample(np.arange(len(frames)), rate, len(frames) / rate, options, settings)
    return frames, rate, numbers


def _check_alike(sizes: dict[int, tuple[int, int]]) -> None:
    first, (width, height) = next(iter(sizes.items()))
    for number, size in sizes.items():
        if size != (width, height):
            raise BadRow(
                f"has frames of different sizes: frame {first + 1} is {width}x{height}, "
                f"and frame {number + 1} is {size[0]}x{size[1]}"
            )
