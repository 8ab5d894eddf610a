"""The `data` group of the settings."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from rlvlm.errors import UserError, require
from rlvlm.settings.limits import FINITE, POSITIVE, Count, OptionalCount, at_least, one_of
from rlvlm.settings.templates import Template


@dataclass
class ColumnSettings:
    #: The column of prompts, as text or messages. Null recognises the usual names; '' reads none.
    prompt: str | None = None
    #: The column of images, or a list of columns. Null recognises the usual names; '' reads none.
    images: Any = None
    #: The same for videos.
    videos: Any = None
    #: The column of answers; a dot goes inside one, as in `meta.label`. '' reads none.
    answer: str | None = None


@dataclass
class VideoSettings:
    #: Frames sampled for each second of video, and the rate of a list of frames.
    fps: Annotated[float, POSITIVE] = 2.0
    #: The fewest frames sampled from a video that has that many.
    min_frames: Count = 4
    #: The most frames sampled from a video.
    max_frames: int = 32


@dataclass
class LimitSettings:
    #: The most pixels in an image or a frame, before the processor resizes it.
    pixels: Count = 64_000_000
    #: The most that one side of a picture may be of the other. Qwen's processors stop at 200.
    aspect_ratio: Annotated[float, at_least(1), FINITE] = 200.0
    #: The most frames that a row may ask for from one video.
    frames: Count = 768
    #: The most pixels in the sampled frames of a video together.
    video_pixels: Count = 1_000_000_000
    #: The largest row as stored, image file or download, in MB.
    row_mb: Annotated[float, POSITIVE] = 256.0

    def check_bytes(self, size: int) -> str | None:
        """Why something of `size` bytes is refused, or None."""
        over = size > self.row_mb * 1e6
        return f"is over the {self.row_mb:g} MB of data.limits.row_mb" if over else None


@dataclass
class DataSettings:
    #: The training rows: a file, a glob, a saved dataset, `org/name@split`, a `drawn:` set,
    #: or a list of them. The first three may be at an address such as `s3://bucket/train.parquet`.
    #: An entry may be `{path: ..., name: ..., prompt_template: ..., system_prompt: ...,
    #: max_pixels: ...}`.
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
    #: The folder or address that relative media paths start from. Null is the data file's folder,
    #: or the working one.
    media_dir: str | None = None
    #: Whether http, https, s3 and gs addresses in the rows are fetched. Those in the data file's
    #: own bucket always are.
    allow_urls: bool = False
    #: How frames are sampled. A row's own `fps`, `nframes` and frame limits come first.
    video: VideoSettings = field(default_factory=VideoSettings)
    #: A row over one of these is a bad row, and is refused before it is decoded.
    limits: LimitSettings = field(default_factory=LimitSettings)
    #: The longest prompt, in tokens, after images and video are expanded.
    max_prompt_tokens: Count = 4096
    #: `error` stops at a bad row; `skip` counts it, lists it and goes on.
    on_bad_row: Annotated[str, one_of("error", "skip")] = "error"
    #: Whether each epoch takes the rows in a new order.
    shuffle: bool = True
    #: Processes that decode and tokenise rows. Null is one for every four cores, 1 to 8, on
    #: each of the run's nodes. A number also limits the processes of the scan.
    workers: OptionalCount = None
    #: Passed to the chat template, such as `{enable_thinking: false}`.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    #: Text that every completion starts after. A row's own prefill replaces it.
    prefill: str | None = None
    #: Columns and keys that stay out of the prompt, such as `system`, `tools` or `max_pixels`.
    ignore: list[str] = field(default_factory=list)
    #: The share of each step that each entry of `data.train` gets. Null joins them into one set.
    weights: Annotated[list[float] | None, at_least(0), FINITE] = None
    #: Stop drawing a row once all its completions were correct, with the best rewards that the run
    #: has seen, this many times in a row.
    drop_solved_after: OptionalCount = None

    def validate(self) -> None:
        for key, source in (("train", self.train), ("val", self.val)):
            named = not isinstance(source, int | float | dict)
            require(f"data.{key}", source, named, "a file, a glob, a folder, a Hub id or a list")
        for key in ("images", "videos"):
            value = getattr(self.columns, key)
            names = value if isinstance(value, list) else [value]
            are_names = value is None or all(isinstance(name, str | int) for name in names)
            require(f"data.columns.{key}", value, are_names, "a column's name, or a list of them")
        if self.weights:
            require("data.weights", self.weights, any(self.weights), "above 0 for some entry")
        low, most, high = max(2, self.video.min_frames), self.video.max_frames, self.limits.frames
        bounds = f"from {low} (data.video.min_frames, and 2 or more) to {high} (data.limits.frames)"
        require("data.video.max_frames", most, low <= most <= high, bounds)

        try:
            codecs.lookup(self.encoding)
        except LookupError:
            require("data.encoding", self.encoding, False, "an encoding, such as utf-8 or cp1252")
        if self.media_dir is not None and "://" not in self.media_dir:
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
