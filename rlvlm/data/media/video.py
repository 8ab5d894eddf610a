"""Samples a video, from a file or a list of frames, with the time of each frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.data.media.frames import check_volume, frame_count, sample, span
from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import named
from rlvlm.data.media.video_files import open_video
from rlvlm.data.rows import Options, VideoReference
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings

#: Gives a frame (H, W, 3) the size that a model takes, from the count of frames and the options.
Fit = Callable[[np.ndarray, int, Options], np.ndarray]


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


def unchanged(frame: np.ndarray, count: int, options: Options) -> np.ndarray:
    return frame


def load_video(video: VideoReference, settings: DataSettings) -> Video:
    return fitted_videos(video, settings, [unchanged])[0]


def fitted_videos(
    video: VideoReference, settings: DataSettings, fits: Sequence[Fit]
) -> list[Video]:
    """One for each fit. A frame is decoded once, and dropped as soon as it has been fitted."""

    def stacked(decoded: Iterable[tuple[int, Any]], numbers: list[int]) -> list[np.ndarray]:
        fitted = {
            number: [fit(np.asarray(frame), len(numbers), video.options) for fit in fits]
            for number, frame in decoded
        }
        return [
            np.stack(of_one_fit) for of_one_fit in zip(*(fitted[n] for n in numbers), strict=True)
        ]

    if isinstance(video.source, list | Image.Image):
        rate, duration, moments, images = _read_list(video, load_image, settings)
        clips = stacked(images, moments)
    else:
        with open_video(video.source, settings) as file:
            ticks, rate, duration = file.timeline()
            moments, numbers = sample(ticks, rate, duration, video.options, settings)
            check_volume(len(numbers), file.width, file.height, settings)
            clips = stacked(file.frames(sorted(set(numbers))), numbers)
    start, end = span(duration, video.options)
    total = max(1, round((end - start) * rate))
    return [Video(frames, rate, duration, total, moments) for frames in clips]


def probe_video(video: VideoReference, settings: DataSettings) -> None:
    if isinstance(video.source, list | Image.Image):
        list(_read_list(video, probe_image, settings)[-1])
        return
    with open_video(video.source, settings) as file:
        start, end = span(file.duration or file.timeline()[2], video.options)
        count = frame_count(end - start, round((end - start) * file.rate), video.options, settings)
        check_volume(count, file.width, file.height, settings)


def _read_list(video: VideoReference, read: Callable, settings: DataSettings) -> tuple:
    """The rate, the duration, the chosen frames' numbers, and an iterator that reads those."""
    if not isinstance(frames := video.source, list):
        raise BadRow("is one picture. Give a file, or a list of frames")
    rate = video.options.get("sample_fps", video.options.get("fps", settings.video.fps))
    duration, options = len(frames) / rate, {"fps": rate} | video.options
    _, numbers = sample(np.arange(len(frames)), rate, duration, options, settings)
    return rate, duration, numbers, _read_each(frames, numbers, read, settings)


def _read_each(
    frames: list[Any], numbers: list[int], read: Callable, settings: DataSettings
) -> Iterator[tuple[int, Any]]:
    """Each number once, with its image or its size."""
    sizes: dict[tuple[int, int], str] = {}
    for n in dict.fromkeys(numbers):
        found = named(f"frame {n + 1}", read, frames[n], settings)
        width, height = found.size if isinstance(found, Image.Image) else found
        check_volume(len(numbers), width, height, settings)
        sizes.setdefault((width, height), f"frame {n + 1} is {width}x{height}")
        if len(sizes) > 1:
            raise BadRow(f"has frames of different sizes: {', and '.join(sizes.values())}")
        yield n, found
