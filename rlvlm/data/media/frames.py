"""Chooses which frames of a video the model sees."""

import numpy as np

from rlvlm.data.rows import Options
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings


def span(duration: float, options: Options) -> tuple[float, float]:
    """The start and end, in seconds, of the stretch that a row asks for."""
    start, end = options.get("video_start", 0.0), min(options.get("video_end", duration), duration)
    if start >= end:
        raise BadRow(f"lasts {duration:g} s, and has nothing from video_start to video_end")
    return start, end


def frame_count(seconds: float, available: int, options: Options, settings: DataSettings) -> int:
    """How many frames to take: an even number, because Qwen encodes frames in pairs."""
    if "nframes" in options:
        low = high = options["nframes"]
    else:
        low = options.get("min_frames", settings.video.min_frames)
        high = options.get("max_frames", max(low, settings.video.max_frames))
    wanted = max(low, round(seconds * options.get("fps", settings.video.fps)))
    # Rounding up keeps the last of an odd number of frames, unless that would pass the maximum.
    count = int(min(wanted, available))
    count = max(2, min(count + count % 2, int(high) // 2 * 2))
    if count > settings.limits.frames:
        raise BadRow(
            f"asks for {count} frames, over the {settings.limits.frames} of data.limits.frames"
        )
    return count


def check_volume(count: int, width: int, height: int, settings: DataSettings) -> None:
    if count * width * height > (limit := settings.limits.video_pixels):
        raise BadRow(
            f"gives {count} frames of {width}x{height}, over the {limit:,} of "
            "data.limits.video_pixels. Sample fewer frames, or scale it down"
        )


def sample(
    ticks: np.ndarray, rate: float, duration: float, options: Options, settings: DataSettings
) -> tuple[list[int], list[int]]:
    """Evenly spaced moments, in ticks, and the index of the frame that is visible at each.

    `ticks` (frames,) is when each frame appears, in units of 1 / `rate` seconds.
    """
    start, end = span(duration, options)
    inside = ticks[(ticks >= start * rate - 1e-6) & (ticks < end * rate - 1e-6)]
    if not len(inside):
        inside = np.array([int(start * rate)])
    count = frame_count(end - start, len(inside), options, settings)
    if count >= len(inside):
        moments = np.pad(inside, (0, count - len(inside)), mode="edge")
    else:
        moments = np.linspace(inside[0], inside[-1], count).round().astype(int)
    return moments.tolist(), (np.searchsorted(ticks, moments, side="right") - 1).tolist()
