"""The `data` group of the settings."""

import codecs
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rlvlm.data.templates import Template
from rlvlm.errors import UserError, require, require_choice


@dataclass
class ColumnSettings:
    #: The column of prompts, as text or messages. Null recognises the usual names.
    prompt: str | None = None
    #: The column of images. Null recognises the usual names; '' reads none.
    images: str | None = None
    #: The column of videos. Null recognises the usual names; '' reads none.
    videos: str | None = None
    #: The column of answers; a dot goes inside one, as in `meta.label`. '' reads none.
    answer: str | None = None


@dataclass
class VideoSettings:
    #: Frames sampled for each second of video, and the rate of a list of frames.
    fps: float = 2.0
    #: The fewest frames sampled from a video that has that many.
    min_frames: int = 4
    #: The most frames sampled from a video.
    max_frames: int = 32


@dataclass
class LimitSettings:
    #: The most pixels in an image or a frame, before the processor resizes it.
    pixels: int = 64_000_000
    #: The most that one side of a picture may be of the other. Qwen's processors stop at 200.
    aspect_ratio: float = 200.0
    #: The most frames sampled from a video, whatever its row asks for.
    frames: int = 768
    #: The most pixels in the sampled frames of a video together.
    video_pixels: int = 1_000_000_000
    #: The largest row as stored, image file or download, in MB.
    row_mb: float = 256.0

    def check_bytes(self, size: int) -> str | None:
        """Why something of `size` bytes is refused, or None."""
        if size <= self.row_mb * 1e6:
            return None
        return f"is over the {self.row_mb:g} MB of data.limits.row_mb"


@dataclass
class DataSettings:
    #: The training rows: a file, a glob, a saved dataset, `org/name@split`, or a list of them.
    train: Any = None
    #: The validation rows, in the same forms.
    val: Any = None
    #: Which columns hold what, where their names aren't recognised.
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    #: The encoding of CSV and JSON files that have no byte-order mark.
    encoding: str = "utf-8"
    #: The system turn of every prompt. It replaces a row's own.
    system_prompt: str | None = None
    #: Jinja text, or a file of it, for the last user turn. It sees `content` and the columns.
    prompt_template: str | None = None
    #: Jinja text that gives each row's image from its columns, as in `images/{{ id }}.png`.
    image_path: str | None = None
    #: The folder that relative media paths start from. Null is the data file's folder.
    media_dir: str | None = None
    #: Whether http and https addresses in the data are fetched.
    allow_urls: bool = False
    #: How frames are sampled. A row's own `fps`, `nframes` and frame limits come first.
    video: VideoSettings = field(default_factory=VideoSettings)
    #: A row over one of these is a bad row, and is refused before it is decoded.
    limits: LimitSettings = field(default_factory=LimitSettings)
    #: The longest prompt, in tokens, after images and video are expanded.
    max_prompt_tokens: int = 4096
    #: `error` stops at a bad row; `skip` counts it, lists it and goes on.
    on_bad_row: str = "error"
    #: Whether each epoch takes the rows in a new order.
    shuffle: bool = True
    #: Processes that decode and tokenise rows. Null is one for every four cores, 1 to 8.
    workers: int | None = None

    def validate(self) -> None:
        for key, source in (("train", self.train), ("val", self.val)):
            named = not isinstance(source, int | float | dict)
            require(f"data.{key}", source, named, "a file, a glob, a folder, a Hub id or a list")
        require_choice("data.on_bad_row", self.on_bad_row, ["error", "skip"])
        require("data.columns.prompt", "''", self.columns.prompt != "", "a column's name, or null")

        positive = {
            "max_prompt_tokens": self.max_prompt_tokens,
            "workers": 1 if self.workers is None else self.workers,
            **{f"video.{f.name}": getattr(self.video, f.name) for f in fields(VideoSettings)},
            **{f"limits.{f.name}": getattr(self.limits, f.name) for f in fields(LimitSettings)},
        }
        for key, value in positive.items():
            require(f"data.{key}", value, 0 < value < math.inf, "a number above 0")
        ratio = self.limits.aspect_ratio
        require("data.limits.aspect_ratio", ratio, ratio >= 1, "at least 1")
        low, most, high = max(2, self.video.min_frames), self.video.max_frames, self.limits.frames
        bounds = f"from {low} (data.video.min_frames, and 2 or more) to {high} (data.limits.frames)"
        require("data.video.max_frames", most, low <= most <= high, bounds)

        try:
            codecs.lookup(self.encoding)
        except LookupError:
            require("data.encoding", self.encoding, False, "an encoding, such as utf-8 or cp1252")
        if self.media_dir is not None:
            exists = Path(self.media_dir).expanduser().is_dir()
            require("data.media_dir", self.media_dir, exists, "a folder that exists")
        if self.image_path is not None and self.columns.images:
            raise UserError("data.image_path and data.columns.images are both set. Keep one.")
        self.templates()

    def templates(self) -> tuple[Template | None, Template | None]:
        return (
            Template.for_prompts(self.prompt_template) if self.prompt_template else None,
            Template(self.image_path, "data.image_path") if self.image_path else None,
        )
